"""A text model of 2 GB, a tiny one with its tokenizer, and the settings of a short run."""

import shutil
from pathlib import Path

import pytest

from tests.support import checkpoints
from tests.support.files import write_rows_for

LARGE = {"model_type": "qwen3", "hidden": 1536, "layers": 21, "head_dim": 384, "vocab_size": 16384}


@pytest.fixture(scope="module")
def large_models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("large")
    tiny = checkpoints.text_model(folder / "tiny", model_type="qwen3")
    large = checkpoints.text_model(folder / "large", seed=1, initializer_range=0.02, **LARGE)
    settings = {"data.train": write_rows_for((), folder), "train.steps": 1, "train.prompts_per_step": 2}
    yield tiny, large, Path(large, "model.safetensors").stat().st_size / 1e9, settings | {"rollout.max_new_tokens": 2}
    shutil.rmtree(large)
