"""An adapter by its name on the hub, which is a stand-in on loopback."""

from pathlib import Path

import torch
from huggingface_hub import constants
from transformers import AutoTokenizer

from opsd.holders import open_student, open_teacher
from opsd.setup import load_for_inference
from tests.support import checkpoints
from tests.support.adapters import load_adapted, write_adapter
from tests.support.files import edited_json
from tests.support.hub_reads import FolderHub, serving_as_hub
from tests.support.parts import CPU, make_config

IDS = torch.tensor([[5, 60, 7]])
BASE_COMMIT = "a" * 40
ADAPTER_COMMIT = "b" * 40


def test_an_adapter_and_its_base_are_each_read_at_their_commit_and_then_from_the_cache(tmp_path, monkeypatch):
    whole = checkpoints.text_model(tmp_path / "whole")
    adapter = write_adapter(whole, tmp_path / "adapter")
    AutoTokenizer.from_pretrained(whole).save_pretrained(adapter)
    expected = load_adapted(whole, adapter)(IDS).logits
    with edited_json(Path(adapter, "adapter_config.json")) as settings:
        settings["base_model_name_or_path"] = "someone/base"

    def check(name, source_revision):
        config = make_config({"student.model": name})
        student = open_student(config)
        assert (student.name, student.revision) == ("someone/base", BASE_COMMIT)
        assert (student.source, student.source_revision) == (name, source_revision)
        assert open_teacher("teacher", student, config).same_weights(student)
        torch.testing.assert_close(load_for_inference(student, torch.float32, CPU)(IDS).logits, expected)

    with serving_as_hub(FolderHub, tmp_path / "cache", monkeypatch) as hub:
        hub.repositories = {
            "someone/base": (BASE_COMMIT, Path(whole)),
            "someone/adapter": (ADAPTER_COMMIT, Path(adapter)),
        }
        check("someone/adapter", ADAPTER_COMMIT)
        check(adapter, BASE_COMMIT)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    check("someone/adapter", ADAPTER_COMMIT)
