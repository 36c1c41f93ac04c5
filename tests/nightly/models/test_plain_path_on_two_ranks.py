"""The plain path, mostly on two ranks: across a resume, with LoRA, beside a packed student, and with rewards."""

import pytest

from tests.support.checks.checkpoints.resumes import assert_ends_close
from tests.support.checks.models.plain_runs import (
    PLAIN,
    assert_gemma_3_resumes_and_is_exported,
    assert_text_models_match,
)
from tests.support.interruptions import train_until
from tests.support.ranks import train
from tests.support.runs import assert_close


@pytest.mark.parametrize(("first", "then"), [({}, PLAIN), (PLAIN, {})], ids=["to plain", "to packed"])
def test_a_run_resumes_on_the_other_path_under_zero_3(tmp_path, resumable, unbroken, first, then):
    before = train_until(4, tmp_path, resumable | first)
    after = train(tmp_path, resumable | then | {"train.zero_stage": 3}, 2).succeeded()
    assert_close(after, unbroken)
    assert before.output.count("the teacher take the plain path") == bool(first)
    assert after.output.count("the teacher take the plain path") == bool(then)


def test_gemma_3_with_lora_resumes_bit_for_bit_and_is_evaluated_and_exported(tmp_path, resumable):
    assert_gemma_3_resumes_and_is_exported(tmp_path, resumable, ranks=2, lora={"r": 2})


@pytest.mark.parametrize(("student_type", "teacher_type"), [("gemma2", "llama"), ("llama", "phi")])
def test_one_model_on_each_path_under_zero_3(tmp_path, base, student_type, teacher_type):
    assert_text_models_match(tmp_path, base | {"train.zero_stage": 3}, student_type, teacher_type, ranks=2)


def test_rewards_and_demonstrations_train_as_on_the_packed_path(tmp_path, base):
    settings = base | {
        "loss.routing": {"all_wrong": "sft", "wrong": "distil", "right": "grpo"},
        "data.answer_match": "tests.support.rewards:lucky",
        "train.steps": 2,
        "train.adam_epsilon": 1e-3,
    }
    packed = train(tmp_path / "packed", settings, 2).succeeded()
    plain = train(tmp_path / "plain", settings | PLAIN, 2).succeeded()
    assert_ends_close(plain, packed)


def test_gemma_3_resumes_bit_for_bit_and_is_evaluated_and_exported(tmp_path, resumable):
    assert_gemma_3_resumes_and_is_exported(tmp_path, resumable, ranks=1, lora=None)
