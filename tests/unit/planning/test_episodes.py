"""A plan has room for what episodes add: prompts of their own, paused states and observed images."""

import pytest

from opsd.planning.pass_memory import image_feature_bytes, useful_cache_tokens
from opsd.rollout import PAGE_SIZE
from tests.support import checkpoints
from tests.support.checks.commands.planned_defaults import traced
from tests.support.checks.models.episode_checks import observed_picture
from tests.support.files import write_rows
from tests.support.parts import make_models

ROLLOUT = {"environment": "tests.support.games:Echo", "samples_per_prompt": 4, "max_new_tokens": 100}


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """Its rows have no image."""
    folder = tmp_path_factory.mktemp("job")
    model = checkpoints.qwen3_vl(folder / "model", model_type="qwen3_5")
    rows = write_rows(folder / "rows.jsonl", [{"prompt": "Play.", "turns": 2}])
    workload, config = traced(folder, {"student.model": model, "data.train": rows, "rollout": ROLLOUT})
    return workload, config, make_models(model, {"student.dtype": "bfloat16"}).rollout_engine


def test_the_useful_cache_is_what_the_engine_takes_for_episodes_that_each_open_differently(job):
    workload, config, engine = job
    prompts = [workload.student.prompt] * 12
    planned = useful_cache_tokens(workload.student, config.rollout, 3, len(prompts[0]))

    def room(cache_tokens):
        return engine._cache_size(
            prompts, 12, config.rollout.model_copy(update={"max_cache_tokens": cache_tokens}), True
        )

    assert room(planned) == room(10**9) != room(planned - PAGE_SIZE)


def test_a_frozen_tower_has_room_for_episodes_that_are_all_images(job):
    workload, config, engine = job
    (image,) = observed_picture(engine.backbone.family).images
    token_bytes = engine.backbone.frozen_tower(image).nbytes / image.tokens
    assert image_feature_bytes(workload.student, config.rollout, 3) == pytest.approx(3 * 4 * 100 * token_bytes)
