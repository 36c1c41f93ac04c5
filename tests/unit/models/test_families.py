"""Each family's sampling, prompt lengths and positions, against plain transformers."""

import random
from dataclasses import replace

import pytest
from PIL import Image

from opsd.data.video import Clip
from opsd.errors import UserError
from opsd.models.encoding import encode_media, image_lengths, prompt_length
from opsd.models.families import FAMILIES
from opsd.models.loading.pretrained import PretrainedModel
from opsd.types import ImageSlot, Message, VideoShape, VideoSlot, View
from tests.support import checkpoints
from tests.support.families import BUILDERS, assert_greedy_samples_follow_lone_forwards
from tests.support.files import write_rows_for


def test_sampling_in_a_batch_follows_lone_forwards(family):
    assert_greedy_samples_follow_lone_forwards(family.teacher, family.rows)


@pytest.mark.parametrize(
    "model_type", sorted({name for name, each in FAMILIES.items() if not each.takes} - BUILDERS.keys())
)
def test_the_other_text_models(tmp_path, model_type):
    model = checkpoints.text_model(tmp_path / "model", model_type=model_type)
    assert_greedy_samples_follow_lone_forwards(model, write_rows_for((), tmp_path))


def test_an_internvl_that_reads_an_earlier_layer(tmp_path, rows):
    assert_greedy_samples_follow_lone_forwards(checkpoints.internvl(tmp_path, vision_feature_layer=-2), rows)


def test_lengths_are_predicted_and_budgets_kept_on_odd_sizes(family):
    rng, opened = random.Random(0), PretrainedModel.open("student", family.student, {}).family
    reduced = 0
    for _ in range(40 * bool(family.takes)):
        sizes = [(rng.randint(9, 260), rng.randint(9, 260)) for _ in range(rng.choice([0, 1, 1, 2]))]
        shape = VideoShape(rng.randint(1, 5), rng.randint(15, 160), rng.randint(15, 160), rng.choice([0.1, 1.5]))
        shapes = [shape] * ("video" in family.takes)
        messages = (Message("user", (*[VideoSlot()] * len(shapes), *[ImageSlot()] * len(sizes), "Why?")),)
        pictures = [Image.new("RGB", size[::-1]) for size in sizes]
        clips = [Clip([Image.new("RGB", (width, height))] * frames, fps) for frames, height, width, fps in shapes]
        least, most = (max(image_lengths(opened, sizes, each), default=1) for each in (1, None))
        budget = rng.randint(min(least, most), most)
        for each in (None, budget):
            prompt = encode_media(opened, View(messages, (), image_budget=each), pictures, clips)
            assert prompt_length(opened, View(messages, (), (), each), sizes, shapes) == len(prompt), (sizes, shapes)
        assert all(image.tokens <= budget for image in prompt.images[: len(sizes)]), sizes
        reduced += budget < most
    assert reduced > 5 or not family.takes or family.name == "gemma3"  # its images all take the same


@pytest.mark.parametrize("edge", [20, 45, 63, 70, 96])
def test_smolvlms_tiles_are_predicted_for_any_longest_edge(smol, edge):
    rng, opened = random.Random(edge), PretrainedModel.open("student", smol, {"size": {"longest_edge": edge}}).family
    view = View((Message("user", (ImageSlot(), "Why?")),), ())
    for size in [(56, 80), (80, 56), *((rng.randint(9, 260), rng.randint(9, 260)) for _ in range(40))]:
        prompt = encode_media(opened, view, [Image.new("RGB", size[::-1])])
        assert prompt_length(opened, view, [size], []) == len(prompt), size


def test_a_smaller_budget_keeps_the_aspect_ratio_and_uses_most_of_the_budget(tmp_path):
    opened = PretrainedModel.open("student", checkpoints.qwen_vl(tmp_path), {"max_pixels": 10**6}).family
    messages, picture = [Message("user", (ImageSlot(), "?"))], Image.new("RGB", (840, 420))
    (image,) = encode_media(opened, View(messages, (), image_budget=205), [picture]).images
    assert image.grid == (1, 20, 40)


def test_qwen_counts_a_videos_time_by_its_sampled_rate(tmp_path):
    opened = PretrainedModel.open("student", checkpoints.qwen_vl(tmp_path, architecture="Qwen2_5_VL"), {}).family
    clip = Clip([Image.new("RGB", (14, 14))] * 6, fps=2)
    for fps, step in ((2, 4), (0.5, 16)):
        prompt = encode_media(opened, View((Message("user", (VideoSlot(), "?")),), ()), [], [replace(clip, fps=fps)])
        assert prompt.grid_positions[0, prompt.image_positions].diff().tolist() == [step, step]


def test_a_setting_that_internvls_processor_would_ignore(tmp_path):
    with pytest.raises(UserError, match=r"crop_to_patches has no effect on this model\. Use max_patches"):
        PretrainedModel.open("student", checkpoints.internvl(tmp_path), {"crop_to_patches": False})
