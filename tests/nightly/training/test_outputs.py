"""Further layouts, losses and widths for the checks of a run's outputs."""

import pytest

from tests.support import checkpoints
from tests.support.checks.training.output_checks import (
    assert_final_model_generates,
    assert_head_survives,
    assert_nothing_to_learn,
)
from tests.support.ranks import train


@pytest.mark.parametrize("beta", [0, 1])
def test_the_same_model_and_prompt_give_zero_loss_and_a_warning(tmp_path, base, beta):
    assert_nothing_to_learn(tmp_path, base, beta)


@pytest.mark.parametrize(("has_own_head", "stage"), [(False, 0), (False, 2), (True, 0), (True, 2), (True, 3)])
def test_the_head_survives_when_the_tying_flags_disagree(tmp_path, base, has_own_head, stage):
    assert_head_survives(tmp_path, base, has_own_head, stage)


@pytest.mark.parametrize("lora", [None, {"r": 2}], ids=["full", "LoRA"])
def test_the_final_model_of_zero_3_generates_in_plain_transformers(tmp_path, base, student, lora):
    settings = {"student.lora": lora, "train.learning_rate": 0.01, "train.zero_stage": 3}
    result = train(tmp_path, base | settings, 2).succeeded()
    assert_final_model_generates(result.folder / "final", student)


def test_heads_of_the_real_widths(tmp_path, base):
    student = checkpoints.llava_onevision(tmp_path / "student", hidden=16, head=152000, tied=True)
    teacher = checkpoints.llava_onevision(tmp_path / "teacher", seed=1, hidden=24, head=152128)
    settings = {"student.model": student, "teacher.model": teacher, "train.steps": 3, "train.learning_rate": 0.01}
    result = train(tmp_path, base | settings | {"rollout.samples_per_prompt": 1}).succeeded()
    assert result.steps[-1]["loss"] < result.steps[0]["loss"]
    assert result.steps[0]["entropy/student"] > 11  # over the whole head: the tokenizer's 261 ids would give under 6
    assert max(token for rollout in result.rollouts for token in rollout["completion_ids"]) < 261
