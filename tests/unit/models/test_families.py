"""Each family's sampling, prompt lengths and positions, against plain transformers.

Each class in opsd/models/families has a case here. The nightly tier has the other models that those classes serve.
"""

from dataclasses import replace

import pytest
from PIL import Image

from opsd.data.video import Clip
from opsd.errors import UserError
from opsd.holders import open_model
from opsd.models.encoding import encode_media
from opsd.types import ImageSlot, Message, VideoSlot, View
from tests.support import checkpoints
from tests.support.checks.models.family_cases import on_families
from tests.support.checks.models.path_agreement import (
    assert_bfloat16_keeps_the_path,
    assert_both_paths_train_the_same_weights_and_sample_alike,
    assert_samples_greedily_on_its_own_path,
)
from tests.support.checks.models.prompt_lengths import (
    assert_lengths_are_predicted_and_budgets_kept,
    assert_smolvlms_tiles_are_predicted,
)
from tests.support.files import write_rows_for


@on_families("llava_onevision", "qwen2_vl", "qwen2_5_vl", "internvl", "idefics3", "qwen3_vl_moe", "qwen3_5")
def test_sampling_in_a_batch_follows_lone_forwards(family, caplog):
    assert_samples_greedily_on_its_own_path(family.teacher, family.rows, caplog)


@pytest.mark.parametrize("model_type", ["qwen3", "qwen3_5_moe_text"])
def test_and_so_it_does_in_a_text_model(tmp_path, caplog, model_type):
    checkpoint = checkpoints.text_model(tmp_path / "model", model_type=model_type)
    assert_samples_greedily_on_its_own_path(checkpoint, write_rows_for((), tmp_path), caplog)


def test_an_internvl_that_reads_an_earlier_layer(tmp_path, rows, caplog):
    assert_samples_greedily_on_its_own_path(checkpoints.internvl(tmp_path, vision_feature_layer=-2), rows, caplog)


@on_families("qwen3_vl_moe", "qwen3_5", "gemma3")
def test_rounding_does_not_send_a_family_down_the_plain_path(family):
    assert_bfloat16_keeps_the_path(family)


@pytest.mark.parametrize(
    ("family", "trained"),
    [("qwen3_5", "all weights"), ("llava_onevision", "LoRA")],
    indirect=["family"],
    scope="module",
)
def test_both_paths_train_the_same_weights_under_the_same_names_and_sample_alike(family, trained):
    assert_both_paths_train_the_same_weights_and_sample_alike(family, trained)


@on_families("llava_onevision", "qwen2_5_vl", "internvl", "idefics3", "qwen3_vl_moe", "gemma3")
def test_lengths_are_predicted_and_budgets_kept_on_odd_sizes(family):
    assert_lengths_are_predicted_and_budgets_kept(family)


@pytest.mark.parametrize("smol", ["SmolVLM"], indirect=True)
@pytest.mark.parametrize("edge", [20, 70, 96], ids=["under a tile", "between tiles", "whole tiles"])
def test_smolvlms_tiles_are_predicted_for_any_longest_edge(smol, edge):
    assert_smolvlms_tiles_are_predicted(smol, edge)


def test_a_smaller_budget_keeps_the_aspect_ratio_and_uses_most_of_the_budget(tmp_path):
    opened = open_model("student", checkpoints.qwen_vl(tmp_path), {"max_pixels": 10**6}).family
    messages, picture = [Message("user", (ImageSlot(), "?"))], Image.new("RGB", (840, 420))
    (image,) = encode_media(opened, View(messages, (), image_budget=205), [picture]).images
    assert image.grid == (1, 20, 40)


def test_qwen_counts_a_videos_time_by_its_sampled_rate(tmp_path):
    opened = open_model("student", checkpoints.qwen_vl(tmp_path, architecture="Qwen2_5_VL"), {}).family
    clip = Clip([Image.new("RGB", (14, 14))] * 6, fps=2)
    for fps, step in ((2, 4), (0.5, 16)):
        prompt = encode_media(opened, View((Message("user", (VideoSlot(), "?")),), ()), [], [replace(clip, fps=fps)])
        assert prompt.grid_positions[0, prompt.image_positions].diff().tolist() == [step, step]


def test_a_setting_that_internvls_processor_would_ignore(tmp_path):
    with pytest.raises(UserError, match=r"crop_to_patches has no effect on this model\. Use max_patches"):
        open_model("student", checkpoints.internvl(tmp_path), {"crop_to_patches": False})
