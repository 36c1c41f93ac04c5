"""Episodes against the float64 oracle, for each family and layout."""

from functools import partial

import pytest

from tests.support import checkpoints
from tests.support.checks.training.episodes import check_episodes, write_game
from tests.support.checks.training.runs import TRAINED_TOWER, layout
from tests.support.ranks import train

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


METHODS = {
    "an EMA teacher": {"teacher.model": "ema", "teacher.ema_rate": 0.1, "train.zero_stage": 3},
    "LoRA": {"teacher.model": "self", "student.lora": {"r": 2}},
    "several updates": {"loss.routing": {"distil": 1, "grpo": 1}, "train.mini_batches": 2, "train.ppo_epochs": 2},
    "a reference": {"loss.routing": {"grpo": 1, "kl": 0.1}},
    "a sibling": {"teacher.context": "sibling", "rollout.samples_per_prompt": 4},
    "top k": {"loss.top_k": 5},
    "a sharper teacher": {"teacher.model": "self", "data.image_token_budgets": [6], "teacher.prefix_cache_mb": 8},
    "a divided sequence": {"train.sequence_parallel_size": 2, "eval.samples": 2},
}


@pytest.mark.parametrize("name", METHODS)
def test_a_method_trains_on_episodes_and_is_evaluated(tmp_path, name):
    settings = write_game(tmp_path / "game", checkpoints.qwen3_vl, turns=(4, 1, 3, 2))
    settings |= {"data.eval": settings["data.train"], "train.steps": 2} | METHODS[name]
    result = train(tmp_path, settings, 2).succeeded()
    assert all(step["grad_norm"] > 0 for step in result.steps)
    assert [evaluation["step"] for evaluation in result.evaluations if "eval/accuracy" in evaluation] == [0, 2]
