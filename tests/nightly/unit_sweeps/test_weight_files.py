"""Weights that are read or written one at a time, for the models that the unit tests leave out."""

import pytest

from tests.support.checks.models.family_cases import families_but
from tests.support.checks.models.weights_one_at_a_time import (
    assert_family_loads_and_saves_as_in_transformers,
    assert_loads_as_transformers_does,
)


@pytest.mark.parametrize("name", families_but("llava_onevision", "qwen3_vl_moe", "qwen3_moe"))
def test_each_family_loads_and_saves_as_in_transformers(tmp_path, name):
    assert_family_loads_and_saves_as_in_transformers(name, tmp_path)


@pytest.mark.parametrize("name", ["llava-onevision-qwen2-7b-ov-hf", "Qwen2.5-VL-3B-Instruct"])
def test_published_names_and_layouts(published, name):
    assert_loads_as_transformers_does(published(name))
