"""The objectives and moving teachers on two ranks, in the layouts that the short suite leaves out."""

import pytest

from tests.support.checks.training import objectives
from tests.support.checks.training.runs import layout, write_text_task
from tests.support.ema import assert_an_ema_is_right_and_resumes


@pytest.mark.parametrize(
    ("case", "stage", "budget"),
    [
        ("sft", 3, 400),
        ("grpo", 2, 125),
        ("rlsd", 0, 125),
        ("dyme", 0, 400),
        ("distil_on_wrong, sampled", 2, 125),
        ("all four, clipped top-k", 3, 400),
    ],
)
def test_an_objective_is_the_oracles(tmp_path, base, case, stage, budget):
    objectives.check_objective(tmp_path, base | layout(stage, budget), case, ranks=2)


@pytest.mark.parametrize(
    ("routing", "stage"), [("dyme", 3), ("grpo", 2)], ids=["GRPO beside SFT", "GRPO beside nothing"]
)
def test_ranks_that_route_differently(tmp_path, base, routing, stage):
    objectives.check_ranks_that_route_differently(tmp_path, base, stage, routing)


def test_an_ema_of_adapters_under_zero_3_is_the_value_worked_out_on_paper_and_resumes(tmp_path, resumable):
    assert_an_ema_is_right_and_resumes(tmp_path, resumable | write_text_task(tmp_path / "task"), lora={"r": 2})


@pytest.mark.parametrize("rate", [1, 0.25], ids=["live", "ema"])
def test_under_zero_3_a_moving_teacher_scores_with_its_moved_weights(tmp_path, base, rate):
    objectives.check_a_moving_teacher_scores_with_its_moved_weights(tmp_path, base | layout(3), rate, ranks=2)
