"""Checks that a prompt's length, as predicted from the sizes of its media, is that of the encoded prompt."""

import random

import torch
from PIL import Image

from opsd.data.video import Clip
from opsd.holders import open_model
from opsd.models.encoding import encode, encode_media, image_lengths, prompt_length
from opsd.types import ImageSlot, ImageSource, Message, VideoShape, VideoSlot, View
from tests.support.oracle import chat_inputs
from tests.support.parts import make_models


def blank_view(folder, sizes):
    """Write a red picture of each height and width, and return a question about them."""
    images = []
    for height, width in sizes:
        path = folder / f"{height}x{width}.bmp"
        Image.new("RGB", (width, height), "red").save(path)
        images.append(ImageSource(path))
    return View((Message("user", (*[ImageSlot()] * len(sizes), "Why?")),), tuple(images))


def assert_lengths_are_predicted_and_budgets_kept(family):
    rng = random.Random(0)
    opened = open_model("student", family.student, {}).family
    reduced = 0
    for _ in range(40):
        sizes = [(rng.randint(9, 260), rng.randint(9, 260)) for _ in range(rng.choice([0, 1, 1, 2]))]
        shape = VideoShape(rng.randint(1, 5), rng.randint(15, 160), rng.randint(15, 160), rng.choice([0.1, 1.5]))
        shapes = [shape] * ("video" in family.modalities)
        messages = (Message("user", (*[VideoSlot()] * len(shapes), *[ImageSlot()] * len(sizes), "Why?")),)
        pictures = [Image.new("RGB", size[::-1]) for size in sizes]
        clips = [Clip([Image.new("RGB", (width, height))] * frames, fps) for frames, height, width, fps in shapes]
        least = max(image_lengths(opened, sizes, 1), default=1)
        most = max(image_lengths(opened, sizes, None), default=1)
        tight_budget = rng.randint(min(least, most), most)
        for budget in (None, tight_budget):
            view = View(messages, (), image_budget=budget)
            prompt = encode_media(opened, view, pictures, clips)
            assert prompt_length(opened, view, sizes, shapes) == len(prompt), (sizes, shapes)
        assert all(image.tokens <= tight_budget for image in prompt.images[: len(sizes)]), sizes
        reduced += tight_budget < most
    assert reduced > 5 or family.name == "gemma3"  # its images all take the same


def assert_smolvlms_tiles_are_predicted(checkpoint, longest_edge):
    rng = random.Random(longest_edge)
    opened = open_model("student", checkpoint, {"size": {"longest_edge": longest_edge}}).family
    view = View((Message("user", (ImageSlot(), "Why?")),), ())
    random_sizes = [(rng.randint(9, 260), rng.randint(9, 260)) for _ in range(40)]
    for size in [(56, 80), (80, 56), *random_sizes]:
        prompt = encode_media(opened, view, [Image.new("RGB", size[::-1])])
        assert prompt_length(opened, view, [size], []) == len(prompt), size


def assert_ids_lengths_and_features_agree(checkpoint, folder, random_cases):
    """Compare with transformers' own processor, on extreme sizes and on so many random ones."""
    rng = random.Random(0)
    backbone = make_models(checkpoint).student.network
    cases = [[(1, 1)], [(3, 3)], [(2, 300)], [(300, 2)], [(28, 28)], []]
    for _ in range(random_cases):
        cases.append([(rng.randint(3, 260), rng.randint(3, 260)) for _ in range(rng.choice([1, 1, 2]))])
    for sizes in cases:
        view = blank_view(folder, sizes)
        prompt = encode(backbone.family, view)
        expected = chat_inputs(backbone.family.processor, "Why?", [image.path for image in view.images])
        assert torch.equal(prompt.ids, expected["input_ids"][0]), sizes
        assert prompt_length(backbone.family, view, sizes) == len(prompt), sizes
        assert len(backbone._image_features(prompt.images)) == len(prompt.image_positions), sizes
