"""Every family, and teachers of another family, against the float64 oracle under ZeRO."""

import pytest

from opsd.models.families import FAMILIES
from tests.support.checks.models.model_pairs import (
    TRAINED_TOWER,
    assert_a_text_teacher_needs_rows_without_images,
    assert_trains_as_the_oracle,
    build_pair,
)
from tests.support.families import BUILDERS

SMALL_MICRO_BATCHES = {"train.max_tokens_per_micro_batch": 150, "train.activation_checkpointing": True}


@pytest.mark.parametrize("model_type", BUILDERS)
def test_a_step_with_a_trained_tower_under_zero_3(tmp_path, base, model_type):
    settings = base | SMALL_MICRO_BATCHES | TRAINED_TOWER | {"train.zero_stage": 3}
    result = assert_trains_as_the_oracle(tmp_path, build_pair(tmp_path, model_type), settings, ranks=2)
    assert result.output.count("plain path") == (model_type not in FAMILIES)


@pytest.mark.parametrize(
    ("student_type", "teacher_type", "stage"), [("llama", "qwen3_moe", 3), ("qwen3_vl", "qwen3_vl_moe", 2)]
)
def test_a_dense_student_with_a_mixture_of_experts_as_teacher(tmp_path, base, student_type, teacher_type, stage):
    pair = build_pair(tmp_path, student_type, teacher_type)
    assert_trains_as_the_oracle(tmp_path, pair, base | SMALL_MICRO_BATCHES | {"train.zero_stage": stage}, ranks=2)


@pytest.mark.parametrize(("student_type", "teacher_type"), [("qwen3_vl", "qwen3_5"), ("qwen3_5", "qwen2_5_vl")])
def test_a_teacher_of_another_family(tmp_path, base, student_type, teacher_type):
    pair = build_pair(tmp_path, student_type, teacher_type, media=("image",))
    assert_trains_as_the_oracle(tmp_path, pair, base, ranks=2)


def test_a_student_on_the_plain_path_with_a_teacher_that_has_no_tower(tmp_path, base):
    pair = build_pair(tmp_path, "gemma3", "llama", media=("image",))
    assert_a_text_teacher_needs_rows_without_images(tmp_path, pair, base, ranks=2)
