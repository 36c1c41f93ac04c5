"""The faults that take ranks or an engine to show, for the layers and the path that LLaVA-OneVision does not have."""

import pytest

from tests.support.checks.models.model_pairs import (
    FEW_TOKENS,
    assert_trains_as_the_oracle,
    assert_unlike_ranks_stay_in_step,
    build_pair,
)
from tests.support.files import write_rows
from tests.support.ranks import train


@pytest.mark.parametrize(
    ("model_type", "stage", "second_rank_has"),
    [("qwen3_vl_moe", 3, "text"), ("gemma3", 3, "text")],
)
def test_ranks_with_unlike_work_stay_in_step(tmp_path, base, model_type, stage, second_rank_has):
    settings = base | FEW_TOKENS | {"train.zero_stage": stage, "train.activation_checkpointing": True}
    result = assert_unlike_ranks_stay_in_step(tmp_path, build_pair(tmp_path, model_type), settings, second_rank_has)
    assert result.output.count("plain path") == (model_type == "gemma3")


def test_recurrent_layers_take_the_plain_path_when_sequences_are_to_be_divided(tmp_path, base):
    pair = build_pair(tmp_path, "qwen3_5")
    settings = base | FEW_TOKENS | {"train.sequence_parallel_size": 2, "train.prompts_per_step": 3}
    result = assert_trains_as_the_oracle(tmp_path, pair, settings, ranks=2)
    assert "Each rank reads whole rows" in result.output


@pytest.mark.parametrize(
    ("model_type", "row", "cap", "side"),
    [("gemma3", {"images": ["0.png"]}, 30, "student"), ("qwen3_5", {"teacher_prompt": "x" * 300}, 200, "teacher")],
)
def test_a_prompt_past_the_cap_is_named_and_never_cut(tmp_path, base, model_type, row, cap, side):
    pair = build_pair(tmp_path, model_type)
    rows = write_rows(tmp_path / "long.jsonl", [{"prompt": "Hm?"}, {"prompt": "Hm?", **row}])
    result = train(tmp_path, base | pair.settings | {"data.train": rows, "data.max_prompt_tokens": cap})
    result.refused("long.jsonl, line 2", f"{side}'s prompt", f"max_prompt_tokens ({cap})")
