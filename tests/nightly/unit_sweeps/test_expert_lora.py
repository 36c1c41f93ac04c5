"""LoRA on the experts of the mixtures that tests/unit/models/test_expert_lora.py leaves out."""

import pytest

from tests.support.checks.models.expert_adapters import MIXTURES, assert_experts_are_adapted_as_peft_does_it


@pytest.mark.parametrize("mixture", sorted(MIXTURES.keys() - {"qwen3_moe", "gpt_oss"}))
def test_experts_are_adapted_as_peft_does_it_and_export_either_way(tmp_path, mixture):
    assert_experts_are_adapted_as_peft_does_it(mixture, tmp_path)
