"""Families against the float64 oracle, with text, image, multi-image and video rows mixed as they allow.

test_pitfalls.py has Qwen3.5 and Gemma 3, and tests/nightly has every family on two ranks.
"""

import pytest

from tests.support import checkpoints
from tests.support.checks.models.model_pairs import (
    FEW_TOKENS,
    assert_a_text_teacher_needs_rows_without_images,
    assert_trains_as_the_oracle,
    build_pair,
)
from tests.support.files import write_rows
from tests.support.ranks import train


@pytest.mark.parametrize(
    "model_type", ["llava_onevision", "qwen2_vl", "qwen2_5_vl", "internvl", "idefics3", "qwen3_vl_moe"]
)
def test_a_step_matches_the_oracle(tmp_path, base, model_type):
    pair = build_pair(tmp_path, model_type)
    result = assert_trains_as_the_oracle(tmp_path, pair, base | FEW_TOKENS | {"train.zero_stage": 0})
    assert "plain path" not in result.output


def test_a_dense_student_with_a_teacher_that_has_experts_and_no_tower(tmp_path, base):
    pair = build_pair(tmp_path, "qwen3_vl", "qwen3_moe", media=("image",))
    assert_a_text_teacher_needs_rows_without_images(tmp_path, pair, base | FEW_TOKENS, ranks=1)


@pytest.mark.parametrize(("build", "kind"), [(checkpoints.text_model, "image"), (checkpoints.internvl, "video")])
def test_media_that_a_family_does_not_take(tmp_path, rows, build, kind):
    row = {"prompt": "?", "images": [], f"{kind}s": [rows.replace("rows.jsonl", "0.png")]}
    settings = {"student.model": build(tmp_path / "model"), "data.train": write_rows(tmp_path / "rows.jsonl", [row])}
    train(tmp_path, settings).refused("rows.jsonl, line 1", f"takes no {kind}s")
