"""A written model reads as its base does, in transformers 4.57 and in transformers 5."""

import json
import os
import shutil
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from opsd.checkpoints.hugging_face import write_model
from opsd.holders import open_model
from opsd.types import VideoShape
from tests.support import checkpoints
from tests.support.checks.checkpoints.written_models import assert_reads_as, assert_same_logits, changed_files, load
from tests.support.files import copy_checkpoint, edited_json
from tests.support.published import as_published
from tests.support.ranks import run_ranks, train
from tests.support.readings import read, read_with_transformers_4


@pytest.fixture(scope="module")
def older(tmp_path_factory):
    return as_published(checkpoints.llava_onevision(tmp_path_factory.mktemp("older"), tied=True))


@pytest.fixture
def warnings(monkeypatch):
    said = []
    monkeypatch.setattr("opsd.checkpoints.hugging_face.log.warning", said.append)
    return said


def changed_values(folder, base, name):
    ours, theirs = (json.loads(Path(each, name).read_text()) for each in (folder, base))
    return differences(ours, theirs)


def differences(ours, theirs):
    changed = {key: ours.get(key) for key in {*ours, *theirs} if ours.get(key) != theirs.get(key)}
    return {key: differences(new, theirs[key]) if isinstance(new, dict) else new for key, new in changed.items()}


def test_whole_weights_merged_ones_and_adapters_in_both_versions(tmp_path, older):
    settings = {"image_mean": [0.2, 0.3, 0.4]}
    write_model(*load(older), tmp_path / "whole", merge_lora=False)
    write_model(*load(older, settings), tmp_path / "set", merge_lora=False)
    adapted = load(older, lora={"alpha": 3})  # in the tower too, whose modules transformers 5 renamed
    write_model(*adapted, tmp_path / "merged", merge_lora=True)
    write_model(*adapted, tmp_path / "adapter", merge_lora=False)
    write_model(*load(older, lora={"target_modules": ["fc1"]}), tmp_path / "narrow", merge_lora=False)
    assert changed_files(tmp_path / "whole", older) == changed_files(tmp_path / "merged", older) == set()

    requests = {name: [tmp_path / name] for name in ("whole", "set", "merged", "adapter")}
    requests |= {f"PEFT {name}": [tmp_path / name, older] for name in ("adapter", "narrow")}
    requests |= {"base": [older], "base set": [older, None, settings]}
    four, five = read_with_transformers_4(tmp_path, requests), {name: read(*each) for name, each in requests.items()}
    assert four["whole"]["rope"]["rope_theta"] == 50 and len(set(four["whole"]["templates"])) == 2
    for version in (four, five):
        for name in requests:
            assert_reads_as(version[name], version["base set" if "set" in name else "base"])
            assert_same_logits(version[name], five[name])
        assert torch.equal(version["whole"]["logits"], version["base"]["logits"])
        assert_same_logits(version["adapter"], version["merged"])
        assert_same_logits(version["PEFT adapter"], version["merged"])
        for name in ("set", "merged", "PEFT narrow"):
            assert not torch.allclose(version[name]["logits"], version["base"]["logits"], atol=2e-2)


@pytest.mark.parametrize(
    ("settings", "bounds_videos"),
    [({"max_pixels": 512**2}, False), ({"size": {"shortest_edge": 256**2, "longest_edge": 512**2}}, True)],
)
def test_qwen3_vl_is_written_with_its_bound_on_pixels(tmp_path, published, warnings, settings, bounds_videos):
    write_model(*load(published("Qwen3-VL-4B-Instruct"), settings), tmp_path / "out", merge_lora=False)
    family = open_model("student", str(tmp_path / "out"), {}).family
    assert family.image_lengths([(1024, 1024)], {}) == [256] and not warnings
    assert (family.video_length(VideoShape(8, 1024, 1024, 2.0)) < 256) == bounds_videos


def test_only_what_training_changed_is_patched(tmp_path, older):
    base, out = Path(copy_checkpoint(older, tmp_path / "base")), tmp_path / "out"
    with edited_json(base / "config.json") as config:
        config["tie_word_embeddings"] = False  # its text model's is true
    with edited_json(base / "processor_config.json") as processor:
        processor["num_image_tokens"] = 729
    with edited_json(base / "tokenizer_config.json") as tokenizer:
        tokenizer["image_std"] = [0.1, 0.1, 0.1]
    with edited_json(base / "generation_config.json") as generation:
        generation.update(do_sample=False, temperature=0.1)  # which transformers refuses to save
    write_model(*load(base, {"padding_side": "left", "image_std": [2, 2, 2]}, dtype=torch.bfloat16), out, False)
    assert {name: changed_values(out, base, name) for name in changed_files(out, base)} == {
        "config.json": {
            "torch_dtype": "bfloat16",
            "tie_word_embeddings": True,
            "text_config": {"dtype": "bfloat16"},
            "vision_config": {"dtype": "bfloat16"},
        },
        "processor_config.json": {"num_image_tokens": 16},
        "tokenizer_config.json": {"padding_side": "left", "image_std": None},
        "preprocessor_config.json": {"image_std": [2, 2, 2]},
        "video_preprocessor_config.json": {"image_std": [2, 2, 2]},
    }


@pytest.mark.parametrize(
    ("build", "settings"),
    [
        (checkpoints.smolvlm, {"do_image_splitting": False}),
        (checkpoints.qwen_vl, {"max_pixels": 4 * 14 * 14}),
        (checkpoints.internvl, {"max_patches": 2, "chat_template": "<IMG_CONTEXT>!"}),
        (checkpoints.text_model, {"chat_template": "{{ messages[0]['content'] }}!"}),
    ],
    ids=["SmolVLM", "Qwen2-VL", "InternVL", "text"],
)
def test_settings_reach_a_base_that_transformers_5_saved(tmp_path, warnings, build, settings):
    base = build(tmp_path / "base")
    write_model(*load(base, settings), tmp_path / "out", merge_lora=False)
    found = read(tmp_path / "out")
    assert not warnings and found["inputs"]["input_ids"].shape != read(base)["inputs"]["input_ids"].shape
    assert_reads_as(found, read(base, None, settings))


def test_a_hub_model_gives_the_files_of_its_revision_and_no_others(tmp_path, older, monkeypatch):
    repository, commits = tmp_path / "models--some--model", ["a" * 40, "b" * 40]
    for commit in commits:
        snapshot = repository / "snapshots" / commit
        (snapshot / "onnx").mkdir(parents=True)
        for blob in Path(copy_checkpoint(older, repository / "blobs" / commit)).iterdir():
            (snapshot / blob.name).symlink_to(os.path.relpath(blob, snapshot))
        for name in ("README.md", "pytorch_model.bin", "model.safetensors.index.json", "onnx/config.json"):
            (snapshot / name).write_text("{}")
        (snapshot / "vocab.json").symlink_to("gone")
    (snapshot / "chat_template.json").write_text(json.dumps({"chat_template": "newer"}))
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commits[1])
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))

    model, base = load(older, lora={"alpha": 1})
    base = replace(base, name="some/model", hub_arguments={"revision": commits[0]})
    write_model(model, base, tmp_path / "merged", merge_lora=True)
    write_model(model, base, tmp_path / "adapter", merge_lora=False)
    shutil.rmtree(repository)
    assert changed_files(tmp_path / "merged", older) == set()
    assert [path.name for path in tmp_path.glob("merged/*safetensors*")] == ["model.safetensors"]
    assert json.loads((tmp_path / "adapter/adapter_config.json").read_text())["revision"] == commits[0]


@pytest.mark.parametrize("fate", ["gone", "another model", "another vocabulary", "damaged", "no generation config"])
def test_the_trained_weights_outlive_their_base(tmp_path, older, teacher, warnings, fate):
    base = Path(copy_checkpoint(older, tmp_path / "base"))
    adapted = load(base, lora={"alpha": 2})
    write_model(*adapted, tmp_path / "before", merge_lora=True)
    if fate in ("gone", "another model"):
        shutil.rmtree(base)
    if fate == "another model":
        copy_checkpoint(teacher, base)
    elif fate == "another vocabulary":
        with edited_json(base / "tokenizer.json") as tokenizer:
            ids = tokenizer["model"]["vocab"]
            ids["a"], ids["b"] = ids["b"], ids["a"]
    elif fate == "damaged":
        (base / "tokenizer.json").write_text("{")
    elif fate == "no generation config":
        (base / "generation_config.json").unlink()
    write_model(*adapted, tmp_path / "after", merge_lora=True)
    (warning,) = warnings
    assert "transformers 4 misreads" in warning and "--base-model" in warning
    after, before = read(tmp_path / "after"), read(tmp_path / "before")
    assert torch.equal(after["logits"], before["logits"]) and after["generation"] == before["generation"]


@pytest.fixture(scope="module")
def written_by_commands(tmp_path_factory, base, older):
    """The folders that `opsd train` and `opsd export --merge-lora` write under a umask of 027."""
    folder = tmp_path_factory.mktemp("commands")
    prepare = partial(os.umask, 0o027)
    settings = base | {"student.model": older, "student.lora": {"r": 2}, "train.prompts_per_step": 1}
    run = train(folder, settings, prepare=prepare).succeeded().folder
    run_ranks(folder, ["export", str(run), str(folder / "merged"), "--merge-lora"], prepare=prepare).succeeded()
    return run / "final", folder / "merged"


def test_every_file_has_the_umask(written_by_commands):
    modes = {path.stat().st_mode & 0o777 for folder in written_by_commands for path in folder.iterdir()}
    assert modes == {0o640}


def test_a_trained_model_has_its_bases_files_and_names_of_weights(written_by_commands, older):
    _, merged = written_by_commands
    assert changed_files(merged, older) == set()
    assert load_file(merged / "model.safetensors").keys() == load_file(f"{older}/model.safetensors").keys()
