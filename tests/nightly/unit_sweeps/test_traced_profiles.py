"""What a trace on the meta device finds, for the families that tests/unit/planning/test_profile.py leaves out."""

import pytest

from tests.support.checks.models.family_cases import families_but
from tests.support.checks.models.traced_profiles import (
    ALL_WEIGHTS,
    LORA,
    assert_remembered_shapes_change_no_figure,
    assert_weights_and_activations_are_the_real_models,
)

UNDER_LORA = ("qwen2_vl", "qwen2_5_vl", "internvl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5_text")


@pytest.mark.parametrize("name", families_but("idefics3", "qwen3_moe", "gemma3"))
def test_weights_and_activations_are_those_of_the_real_model(tmp_path, name):
    assert_weights_and_activations_are_the_real_models(name, tmp_path, LORA if name in UNDER_LORA else ALL_WEIGHTS)


@pytest.mark.parametrize("name", families_but("llama"))
def test_remembered_shapes_change_no_figure(tmp_path, monkeypatch, name):
    assert_remembered_shapes_change_no_figure(name, tmp_path, monkeypatch)
