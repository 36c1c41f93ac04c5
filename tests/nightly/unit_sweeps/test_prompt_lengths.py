"""Predicted prompt lengths, on more families and more sizes than the unit tests have."""

import pytest

from tests.support.checks.models.family_cases import TEXT_FAMILIES, on_families_but
from tests.support.checks.models.prompt_lengths import (
    assert_ids_lengths_and_features_agree,
    assert_lengths_are_predicted_and_budgets_kept,
    assert_smolvlms_tiles_are_predicted,
)


@on_families_but("llava_onevision", "qwen2_5_vl", "internvl", "idefics3", "qwen3_vl_moe", "gemma3", *TEXT_FAMILIES)
def test_lengths_are_predicted_and_budgets_kept_on_odd_sizes(family):
    assert_lengths_are_predicted_and_budgets_kept(family)


@pytest.mark.parametrize(
    ("smol", "edge"),
    [*(("Idefics3", edge) for edge in (20, 45, 63, 70, 96)), ("SmolVLM", 45), ("SmolVLM", 63)],
    indirect=["smol"],
    scope="session",
)
def test_smolvlms_tiles_are_predicted_for_any_longest_edge(smol, edge):
    assert_smolvlms_tiles_are_predicted(smol, edge)


def test_llava_counts_agree_on_many_odd_sizes(tmp_path, student):
    assert_ids_lengths_and_features_agree(student, tmp_path, random_cases=80)


def test_smolvlm_counts_agree_on_many_odd_sizes(tmp_path, smol):
    assert_ids_lengths_and_features_agree(smol, tmp_path, random_cases=80)
