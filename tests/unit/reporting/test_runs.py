"""What the page says of a run."""

import pytest

from opsd.reporting.run_record import RunRecord
from tests.support.parts import make_config


@pytest.mark.parametrize(
    ("settings", "metric", "teachers"),
    [
        ({}, "kl/forward", {"teacher": "self"}),
        ({"loss.routing": "sft"}, "loss", {}),
        ({"teachers.a.model": "large"}, "kl/forward", {"teacher": "self", "a": "large"}),
        ({"teachers.a.model": "large", "data.teacher_column": "by"}, "kl/forward", {"a": "large"}),
        (
            {"teacher.model": "ema", "teachers.a.model": "large", "data.teacher_column": "by"},
            "kl/forward",
            {"teacher": "ema", "a": "large"},
        ),
    ],
)
def test_the_teachers_that_it_names(settings, metric, teachers, tmp_path):
    assert RunRecord("run", True, make_config(settings), [{"step": 1, metric: 0.5}], [], tmp_path).teachers == teachers
