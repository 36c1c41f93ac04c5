"""Faults that users have met in other trainers. The nightly tier rules them out for the other families.

Qwen3.5 has the most parts on the packed path: videos, positions on three axes, and recurrent layers. Gemma 3 takes the
plain path, where transformers' own cache, generation config and logits are at hand.
"""

import pytest

from tests.support.checks.models import family_pitfalls
from tests.support.checks.models.family_cases import on_families


@on_families("qwen3_5")
def test_changing_one_image_changes_only_its_row(family, tmp_path):
    family_pitfalls.assert_changing_one_image_changes_only_its_row(family, tmp_path)


@on_families("gemma3")
def test_placeholders_and_ids_past_the_tokenizer_are_never_sampled(family):
    family_pitfalls.assert_barred_ids_are_never_sampled(family)


@on_families("gemma3")
def test_neither_a_generation_config_nor_activation_checkpointing_changes_the_samples_or_the_cache(family, tmp_path):
    family_pitfalls.assert_generation_config_and_checkpointing_leave_sampling_alone(family, tmp_path)


@on_families("qwen3_5")
def test_a_row_has_the_same_samples_and_loss_alone_and_after_and_beside_longer_ones(family):
    family_pitfalls.assert_a_row_does_not_depend_on_other_rows(family)


@on_families("qwen3_5")
def test_the_same_model_and_prompt_give_exactly_no_loss(family):
    family_pitfalls.assert_the_same_model_and_prompt_give_no_loss(family)


@on_families("qwen3_5")
def test_the_first_eos_is_trained_when_it_is_also_the_pad_id(family, tmp_path):
    family_pitfalls.assert_an_eos_that_is_also_the_pad_id_is_trained(family, tmp_path)


@on_families("gemma3")
def test_heads_of_different_widths_and_no_logits_for_a_prompt(family, tmp_path):
    family_pitfalls.assert_heads_may_differ_in_width_and_a_prompt_gets_no_logits(family, tmp_path)


@on_families("qwen3_5")
@pytest.mark.parametrize("separate_head", [False, True])
def test_the_head_survives_when_the_tying_flags_disagree(family, tmp_path, separate_head):
    family_pitfalls.assert_the_head_survives_when_the_tying_flags_disagree(family, tmp_path, separate_head)


@on_families("qwen3_5")
def test_a_missing_weight_is_fatal(family, tmp_path):
    family_pitfalls.assert_a_missing_weight_is_fatal(family, tmp_path)
