"""Plug-ins and their failures, in the layouts that the short suite leaves out."""

import pytest

from tests.support.checks.training import plugins
from tests.support.checks.training.runs import layout


@pytest.mark.parametrize(
    ("ranks", "settings"),
    [
        (2, layout(3, 150)),
        (2, {"train.zero_stage": 3, "train.sequence_parallel_size": 2}),
        (2, {"train.zero_stage": 3, "train.backbone": "plain"}),
        (3, {"train.zero_stage": 0, "train.gradient_accumulation_steps": 2, "data.workers": 2}),
    ],
    ids=["packed", "sequence parallel", "plain", "three ranks"],
)
def test_a_late_teacher_and_weights_from_log_probabilities(tmp_path, base, ranks, settings):
    plugins.check_a_late_teacher_and_weights_from_log_probabilities(tmp_path, base | settings, ranks)


@pytest.mark.parametrize(("stage", "fault"), [(0, "raises"), (2, "nan"), (3, "raises"), (3, "detached")])
def test_a_failure_on_one_rank_stops_all_and_keeps_the_last_whole_step(tmp_path, base, stage, fault):
    plugins.check_a_failure_on_one_rank_stops_all_and_keeps_the_last_whole_step(tmp_path, base, stage, fault)


@pytest.mark.parametrize(
    "settings", [layout(0), layout(3), {"train.offload_optimizer": True, "student.dtype": "bfloat16"}], ids=str
)
def test_a_failure_after_a_steps_first_update_keeps_the_step_before(tmp_path, base, settings):
    plugins.check_a_failure_after_a_steps_first_update_keeps_the_step_before(tmp_path, base | settings)


def test_on_two_ranks_a_callbacks_state_and_a_plugins_random_numbers_resume_exactly(tmp_path, resumable):
    plugins.check_a_callbacks_state_and_a_plugins_random_numbers_resume_exactly(tmp_path, resumable, ranks=2)
