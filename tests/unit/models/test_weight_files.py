"""Weights that are read or written one at a time, against transformers' own loader and saver."""

import json

import pytest
import torch
from safetensors.torch import load_file

from opsd.checkpoints import weight_files, write_model
from opsd.distributed import OffloadedStore
from opsd.errors import UserError
from opsd.holders import open_model
from opsd.models import load_into
from tests.support import checkpoints
from tests.support.checks.models.weights_one_at_a_time import (
    assert_family_loads_and_saves_as_in_transformers,
    assert_loads_as_transformers_does,
)
from tests.support.files import copy_checkpoint, edited_json, edited_weights
from tests.support.oracle import load_plain
from tests.support.parts import CPU


@pytest.mark.parametrize(
    "name",
    ["llava_onevision", "qwen3_vl_moe", "qwen3_moe"],
    ids=["renamed weights", "experts that are turned", "experts that are joined"],
)
def test_a_family_loads_and_saves_as_in_transformers(tmp_path, name):
    assert_family_loads_and_saves_as_in_transformers(name, tmp_path)


def test_a_published_models_names_and_layouts(published):
    assert_loads_as_transformers_does(published("Qwen3-VL-2B-Instruct-MoE"))


@pytest.mark.parametrize("head", ["absent", "equal", "its own", "alone"])
def test_a_head_that_the_config_ties(tmp_path, head):
    folder = checkpoints.text_model(tmp_path, tie_word_embeddings=True)
    with edited_weights(folder) as weights:
        embedding = (
            weights.pop("model.embed_tokens.weight") if head == "alone" else weights["model.embed_tokens.weight"]
        )
        weights |= {} if head == "absent" else {"lm_head.weight": embedding * (2 if head == "its own" else 1)}
    assert_loads_as_transformers_does(folder)


def test_pickled_weights_are_loaded_whole_and_then_stored(tmp_path):
    folder = checkpoints.text_model(tmp_path)
    torch.save(load_file(tmp_path / "model.safetensors"), tmp_path / "pytorch_model.bin")
    (tmp_path / "model.safetensors").unlink()
    assert_loads_as_transformers_does(folder)


@pytest.mark.parametrize("fault", ["missing", "shape", "cut off"])
def test_broken_files_are_refused(tmp_path, teacher, fault):
    folder = copy_checkpoint(teacher, tmp_path / "broken")
    if fault == "missing":
        with edited_weights(folder) as weights:
            del weights[next(name for name in weights if "down_proj" in name)]
    elif fault == "shape":
        with edited_json(f"{folder}/config.json") as config:
            config["text_config"]["intermediate_size"] += 1
    else:
        file = tmp_path / "broken/model.safetensors"
        file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises(UserError, match="teacher.model: cannot load" + ".*down_proj" * (fault != "cut off")):
        load_into(OffloadedStore(CPU, [CPU]), open_model("teacher", folder, {}), torch.float32)


def test_a_large_model_is_written_as_several_files(tmp_path, teacher, monkeypatch):
    monkeypatch.setattr(weight_files, "_FILE_BYTES", 150_000)
    base = open_model("student", teacher, {})
    write_model(base.load_model(torch.float32, CPU), base, tmp_path / "out", merge_lora=False)
    index = json.loads((tmp_path / "out/model.safetensors.index.json").read_text())
    assert len(set(index["weight_map"].values())) > 2
    torch.testing.assert_close(load_plain(tmp_path / "out").state_dict(), load_plain(teacher).state_dict())
    assert_loads_as_transformers_does(str(tmp_path / "out"))
