"""Episodes against the float64 oracle, for each family and layout."""

from functools import partial

import pytest

from tests.support import checkpoints
from tests.support.checks.training.episodes import check_episodes, write_game
from tests.support.checks.training.runs import TRAINED_TOWER, layout

FAMILIES = {
    "LLaVA-OneVision": checkpoints.llava_onevision,
    "SmolVLM": checkpoints.smolvlm,
    "Qwen2.5-VL": partial(checkpoints.qwen_vl, architecture="Qwen2_5_VL"),
    "Qwen3-VL": checkpoints.qwen3_vl,
    "Qwen3.5": partial(checkpoints.qwen3_vl, model_type="qwen3_5"),
    "InternVL": checkpoints.internvl,
}
LAYOUTS = {
    "DDP": layout(0),
    "ZeRO-2, a trained tower": layout(2) | TRAINED_TOWER,
    "ZeRO-3, split groups": layout(3, 150) | TRAINED_TOWER,
    "ZeRO-2, the plain path": layout(2) | {"train.backbone": "plain"},
    "a divided sequence": layout(2) | {"train.sequence_parallel_size": 2},
    "a small cache": layout(0) | {"rollout.max_cache_tokens": 200},
}


@pytest.fixture(scope="module", params=FAMILIES)
def game(request, tmp_path_factory):
    return write_game(tmp_path_factory.mktemp("game"), FAMILIES[request.param], turns=(4, 1, 3, 2))


@pytest.mark.parametrize("name", LAYOUTS)
def test_episodes_with_images_are_the_oracle(tmp_path, game, name):
    check_episodes(tmp_path, game | LAYOUTS[name], ranks=2)


def test_a_model_without_a_packed_path(tmp_path):
    check_episodes(tmp_path, write_game(tmp_path / "game", checkpoints.gemma3) | layout(3), ranks=2)
