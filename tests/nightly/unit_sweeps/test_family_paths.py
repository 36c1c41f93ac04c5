"""The packed and the plain path of each family, in the cases that tests/unit/models/test_families.py leaves out."""

from itertools import product

import pytest

from opsd.models.families import FAMILIES
from tests.support import checkpoints
from tests.support.checks.models.family_cases import on_families_but
from tests.support.checks.models.path_agreement import (
    TRAINED_PARTS,
    assert_bfloat16_keeps_the_path,
    assert_both_paths_train_the_same_weights_and_sample_alike,
    assert_samples_greedily_on_its_own_path,
)
from tests.support.families import BUILDERS
from tests.support.files import write_rows_for

TEXT_TYPES = {name for name, family_class in FAMILIES.items() if not family_class.modalities}
TRAINED_IN_UNIT_TESTS = [("qwen3_5", "all weights"), ("llava_onevision", "LoRA")]


@on_families_but("llava_onevision", "qwen2_vl", "qwen2_5_vl", "internvl", "idefics3", "qwen3_vl_moe", "qwen3_5")
def test_sampling_in_a_batch_follows_lone_forwards(family, caplog):
    assert_samples_greedily_on_its_own_path(family.teacher, family.rows, caplog, is_plain=family.name == "gemma3")


@pytest.mark.parametrize("model_type", sorted(TEXT_TYPES - {*BUILDERS, "qwen3", "qwen3_5_moe_text"}))
def test_and_so_it_does_in_the_other_text_models(tmp_path, caplog, model_type):
    checkpoint = checkpoints.text_model(tmp_path / "model", model_type=model_type)
    assert_samples_greedily_on_its_own_path(checkpoint, write_rows_for((), tmp_path), caplog)


@on_families_but("qwen3_vl_moe", "qwen3_5", "gemma3")
def test_rounding_does_not_send_a_family_down_the_plain_path(family):
    assert_bfloat16_keeps_the_path(family)


@pytest.mark.parametrize(
    ("family", "trained"),
    [case for case in product(BUILDERS, TRAINED_PARTS) if case not in TRAINED_IN_UNIT_TESTS],
    indirect=["family"],
    scope="module",
)
def test_both_paths_train_the_same_weights_under_the_same_names_and_sample_alike(family, trained):
    assert_both_paths_train_the_same_weights_and_sample_alike(family, trained)
