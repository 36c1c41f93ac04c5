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
from opsd.config.models import LoraSettings
from opsd.models.loading.pretrained import PretrainedModel
from opsd.models.trainable import add_lora, lora_targets
from opsd.types import VideoShape
from tests.support import checkpoints
from tests.support.files import copy_checkpoint, edited_json, write_picture, write_rows, write_rows_for
from tests.support.oracle import reference_step
from tests.support.parts import CPU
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


def load(name, settings=None, lora=None, dtype=torch.float32):
    base = PretrainedModel.open("student", str(name), settings or {})
    model = base.load_model(dtype, CPU)
    if lora:
        settings = LoraSettings(r=2, **lora)
        model = add_lora(model, lora_targets(model, base.family, settings), settings)
        for weight in (weight for weight in model.parameters() if weight.requires_grad):
            weight.detach().normal_(0, 0.05)
    return model, base


def changed_files(folder, base):
    """Those that one of the two lacks, or that differ."""
    ours, theirs = ({path.name: path.read_bytes() for path in Path(each).iterdir()} for each in (folder, base))
    return {name for name in {*ours, *theirs} if ours.get(name) != theirs.get(name) and "safetensors" not in name}


def changed_values(folder, base, name):
    ours, theirs = (json.loads(Path(each, name).read_text()) for each in (folder, base))
    return differences(ours, theirs)


def differences(ours, theirs):
    changed = {key: ours.get(key) for key in {*ours, *theirs} if ours.get(key) != theirs.get(key)}
    return {key: differences(new, theirs[key]) if isinstance(new, dict) else new for key, new in changed.items()}


def assert_reads_as(found, expected):
    """In all but the weights."""
    assert found["unmatched"] == []
    assert all(found[key] == expected[key] for key in ("rope", "templates", "generation"))
    torch.testing.assert_close(found["inputs"], expected["inputs"], rtol=0, atol=0)


def assert_same_logits(found, expected):
    """transformers 4 resizes images with PIL, and transformers 5 with torchvision."""
    torch.testing.assert_close(found["logits"], expected["logits"], rtol=0, atol=5e-3)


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


def test_published_models_after_training(tmp_path, published):
    changes = {
        "llava-onevision-qwen2-0.5b-ov-hf": ({}, {"config.json"}),
        "Qwen2.5-VL-3B-Instruct": ({"max_pixels": 12 * 28 * 28}, {"config.json", "preprocessor_config.json"}),
    }
    row = {"prompt": "What is it?", "images": [write_picture(tmp_path / "0.png", 60, 40)], "answer": "a"}
    settings = {"data.train": write_rows(tmp_path / "rows.jsonl", [row]), "loss.routing": "sft", "train.steps": 1}
    settings |= {"train.prompts_per_step": 1, "train.learning_rate": 1e-2, "train.save_every": 0}
    requests = {}
    for name, (processor, files) in changes.items():
        base, final = published(name), tmp_path / name / "run/final"
        train(tmp_path / name, settings | {"student.model": base, "student.processor": processor}).succeeded()
        assert changed_files(final, base) == files
        assert load_file(final / "model.safetensors").keys() == load_file(f"{base}/model.safetensors").keys()
        requests |= {name: [final], f"base {name}": [base, None, processor]}
    # Without a config.json, only the folder's own files can tell which video processor InternVL has.
    write_model(*load(published("InternVL3-1B-hf"), lora={"alpha": 2}), tmp_path / "adapter", merge_lora=False)
    four = read_with_transformers_4(tmp_path, requests | {"adapter": [tmp_path / "adapter"]})
    assert_same_logits(four["adapter"], read(tmp_path / "adapter"))
    for name in changes:
        five = read(*requests[name])
        assert four[name]["rope"]["rope_theta"] == five["rope"]["rope_parameters"]["rope_theta"] == 1e6
        assert_reads_as(four[name], four[f"base {name}"])
        assert five["templates"] == four[name]["templates"] and five["unmatched"] == []
        assert_same_logits(four[name], five)
        assert not torch.allclose(four[name]["logits"], four[f"base {name}"]["logits"], atol=2e-2)
    assert four[name]["rope"]["rope_scaling"]["mrope_section"] == [16, 24, 24]


def test_published_qwen3_models_train_as_the_reference_does_and_load_again(tmp_path, published):
    rows, requests = write_rows_for(("image", "frames"), tmp_path), {}
    settings = {"data.train": rows, "train.prompts_per_step": 4, "data.shuffle": False, "train.save_every": 0}
    settings |= {"rollout.samples_per_prompt": 2, "rollout.max_new_tokens": 3, "train.steps": 1}
    for name in ("Qwen3-VL-4B-Instruct", "Qwen3-VL-4B-Instruct-MoE", "Qwen3.5-0.8B"):
        base, final = published(name), tmp_path / name / "run/final"
        result = train(tmp_path / name, settings | {"student.model": base, "train.learning_rate": 1e-2}).succeeded()
        expected, changed = read(base), {"config.json"}
        if "3.5" in name:  # it is published without a generation config, and its config.json omits <|im_end|>
            changed.add("generation_config.json")
            expected["generation"]["eos_token_id"] = [248044, 248046]
            expected["generation"].pop("_from_model_config", None)
        assert "plain path" not in result.output and changed_files(final, base) <= changed
        metrics, _ = reference_step(base, base, rows, result.rollouts)
        assert result.steps[0]["loss"] == pytest.approx(metrics["loss"], rel=1e-4)
        ours, theirs = (load_file(f"{each}/model.safetensors") for each in (final, base))
        assert {key: each.shape for key, each in ours.items()} == {key: each.shape for key, each in theirs.items()}
        assert_reads_as(read(final), expected)
        requests |= {} if "3.5" in name else {name: [final]}  # transformers 4 has no Qwen3.5
    for name, four in read_with_transformers_4(tmp_path, requests).items():
        assert four["unmatched"] == []
        assert_same_logits(four, read(*requests[name]))


@pytest.mark.parametrize(
    ("settings", "bounds_videos"),
    [({"max_pixels": 512**2}, False), ({"size": {"shortest_edge": 256**2, "longest_edge": 512**2}}, True)],
)
def test_qwen3_vl_is_written_with_its_bound_on_pixels(tmp_path, published, warnings, settings, bounds_videos):
    write_model(*load(published("Qwen3-VL-4B-Instruct"), settings), tmp_path / "out", merge_lora=False)
    family = PretrainedModel.open("student", str(tmp_path / "out"), {}).family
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


def test_every_file_has_the_umask(tmp_path, base):
    prepare = partial(os.umask, 0o027)
    run = train(tmp_path, base | {"student.lora": {"r": 2}}, prepare=prepare).succeeded().folder
    run_ranks(tmp_path, ["export", str(run), str(tmp_path / "out"), "--merge-lora"], prepare=prepare).succeeded()
    assert {path.stat().st_mode & 0o777 for path in [*run.glob("final/*"), *tmp_path.glob("out/*")]} == {0o640}
