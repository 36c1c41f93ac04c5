"""Each family's halves against float64: traced by Dynamo, and for two of them with Inductor's own kernels."""

import pytest

from tests.support import checkpoints
from tests.support.checks.models.halves import (
    CHECKPOINTING,
    LORA,
    assert_compiled_passes_match_float64,
    assert_decoding_matches_float64,
)
from tests.support.checks.models.model_pairs import assert_trains_as_the_oracle, build_pair
from tests.support.compiling import count_compilations
from tests.support.files import write_rows_for


@pytest.fixture
def packed_family(family, monkeypatch):
    if family.name == "gemma3":
        pytest.skip("it takes the plain path")
    count_compilations(monkeypatch)
    return family


@pytest.mark.parametrize("settings", [{}, LORA | CHECKPOINTING], ids=["all weights", "LoRA and checkpointing"])
def test_passes(packed_family, settings):
    assert_compiled_passes_match_float64(packed_family.student, packed_family.rows, settings)


@pytest.mark.parametrize("compiles", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize("merges", [False, True], ids=["in place", "merged"])
def test_decoding(packed_family, monkeypatch, merges, compiles):
    settings = LORA | {"rollout.merge_weights": merges, "train.compile": compiles}
    assert_decoding_matches_float64(packed_family.student, packed_family.rows, settings, monkeypatch)


@pytest.mark.parametrize("model_type", ["mistral", "qwen3_5_text"])
def test_inductor_on_a_cpu(tmp_path, monkeypatch, model_type):
    checkpoint = checkpoints.text_model(tmp_path / "model", model_type=model_type)
    rows = write_rows_for((), tmp_path)
    assert_compiled_passes_match_float64(checkpoint, rows, LORA, after_prefill=True)
    assert_decoding_matches_float64(checkpoint, rows, LORA | {"train.compile": True}, monkeypatch)


@pytest.mark.parametrize(
    "layout",
    [{"train.zero_stage": 2}, {"train.zero_stage": 3}, {"train.sequence_parallel_size": 2}],
    ids=["ZeRO-2", "ZeRO-3", "sequence parallel"],
)
def test_a_compiled_step_on_two_ranks(tmp_path, base, layout):
    settings = base | layout | CHECKPOINTING | {"train.compile": True, "train.max_tokens_per_micro_batch": 150}
    result = assert_trains_as_the_oracle(tmp_path, build_pair(tmp_path, "llama"), settings, ranks=2)
    assert "unfused" not in result.output and "transformers' layers" not in result.output
