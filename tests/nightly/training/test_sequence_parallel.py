"""Rows divided among ranks, in the layouts and families that the short suite leaves out."""

import json
from functools import partial

import pytest

from tests.support import checkpoints
from tests.support.activations import kept_activations
from tests.support.checks.training import sequence_parallel
from tests.support.checks.training.runs import (
    NO_CHECKPOINTS,
    TRAINED_TOWER,
    layout,
    take_revealing_step,
)
from tests.support.checks.training.sequence_parallel import DIVIDED
from tests.support.files import write_picture, write_rows
from tests.support.ranks import train
from tests.support.steps import around_each_step


@pytest.fixture(scope="module")
def rollouts(base, tmp_path_factory):
    return take_revealing_step(tmp_path_factory.mktemp("alone"), base).rollouts


@pytest.mark.parametrize(
    ("ranks", "size", "settings"),
    [
        pytest.param(2, 2, layout(0) | TRAINED_TOWER, id="DDP"),
        pytest.param(2, 2, layout(1, 125), id="ZeRO-1"),
        pytest.param(2, 2, layout(3, 400), id="ZeRO-3, a frozen tower"),
        pytest.param(4, 2, layout(3, 125) | TRAINED_TOWER, id="two groups, one of which runs a dummy token"),
        pytest.param(4, 4, layout(2, 400) | TRAINED_TOWER, id="more ranks than key heads"),
    ],
)
def test_a_step_matches_the_oracle(tmp_path, base, rollouts, ranks, size, settings):
    sequence_parallel.check_divided_step(tmp_path, base | settings, ranks, size, rollouts)


@pytest.mark.parametrize(
    ("build", "media"),
    [
        (checkpoints.llava_onevision, ("image", "video")),
        (checkpoints.qwen_vl, ("image", "video")),
        (partial(checkpoints.qwen_vl, architecture="Qwen2_5_VL"), ("image", "video")),
        (checkpoints.internvl, ("image",)),
        (checkpoints.smolvlm, ("image",)),
        (checkpoints.text_model, ()),
    ],
    ids=["LLaVA-OV", "Qwen2-VL", "Qwen2.5-VL", "InternVL", "SmolVLM", "text"],
)
def test_each_family_with_its_media(tmp_path, base, build, media):
    sequence_parallel.check_family(tmp_path, base, build, media)


def test_a_single_token_to_train(tmp_path, base):
    sequence_parallel.check_key_heads_that_the_ranks_do_not_divide(tmp_path, base, new_tokens=1)


def record_the_work(folder):
    """The bytes that autograd keeps for the backward pass, and the tiles that the towers read."""

    def wrapper(pipeline, take, step):
        tiles = []
        for backbone in pipeline.models.backbones:
            backbone.frozen_tower.module.register_forward_pre_hook(lambda _, given: tiles.append(len(given[0])))
        with kept_activations(pipeline.engine.weights.values()) as saved:
            outcome = take()
        (folder / f"{pipeline.world.rank}.json").write_text(json.dumps([saved(), sum(tiles)]))
        return outcome

    around_each_step(wrapper)


def test_a_rank_keeps_about_half_of_the_activations_and_reads_half_of_the_tiles(tmp_path, base):
    student = checkpoints.llava_onevision(tmp_path / "student", layers=4)
    frames = [write_picture(tmp_path / f"{n}.png", 30, 30, seed=n) for n in range(20)]
    rows = write_rows(tmp_path / "rows.jsonl", [{"prompt": "What happens? " * 60, "videos": [frames]}])
    settings = base | NO_CHECKPOINTS | {"student.model": student, "data.train": rows, "train.prompts_per_step": 1}
    for name, changes, ranks in (("whole", {}, 1), ("divided", DIVIDED, 2)):
        folder = tmp_path / name
        train(folder, settings | changes, ranks, prepare=partial(record_the_work, folder)).succeeded()
    saved, tiles = json.loads((tmp_path / "whole/0.json").read_text())
    for rank in (0, 1):
        own_saved, own_tiles = json.loads((tmp_path / f"divided/{rank}.json").read_text())
        assert own_saved < 0.65 * saved and (own_tiles, tiles) == (20, 40)
