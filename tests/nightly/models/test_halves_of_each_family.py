"""Each family's halves against float64: traced by Dynamo, and for two of them with Inductor's own kernels."""

import pytest

from tests.support import checkpoints
from tests.support.checks.models.halves import (
    CHECKPOINTING,
    LORA,
    assert_compiled_passes_match_float64,
    assert_decoding_matches_float64,
)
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
