"""Rows divided among ranks, in the layouts and families that the short suite leaves out."""

from functools import partial

import pytest

from tests.support import checkpoints
from tests.support.checks.training import sequence_parallel
from tests.support.checks.training.runs import TRAINED_TOWER, layout, take_revealing_step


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
