"""Models with published files and weight names train, and then read as their bases do in transformers 4.57 and 5."""

import pytest
import torch
from safetensors.torch import load_file

from opsd.checkpoints.hugging_face import write_model
from tests.support.checks.checkpoints.written_models import assert_reads_as, assert_same_logits, changed_files, load
from tests.support.files import write_picture, write_rows, write_rows_for
from tests.support.oracle import oracle_step
from tests.support.ranks import train
from tests.support.readings import read, read_with_transformers_4

LLAVA = "llava-onevision-qwen2-0.5b-ov-hf"
QWEN_2_5_VL = "Qwen2.5-VL-3B-Instruct"
ONE_LARGE_STEP = {"train.steps": 1, "train.learning_rate": 1e-2, "train.save_every": 0}


def weight_shapes(folder):
    return {name: weight.shape for name, weight in load_file(f"{folder}/model.safetensors").items()}


def test_published_models_after_training(tmp_path, published):
    changes = {
        LLAVA: ({}, {"config.json"}),
        QWEN_2_5_VL: ({"max_pixels": 12 * 28 * 28}, {"config.json", "preprocessor_config.json"}),
    }
    row = {"prompt": "What is it?", "images": [write_picture(tmp_path / "0.png", 60, 40)], "answer": "a"}
    rows = write_rows(tmp_path / "rows.jsonl", [row])
    settings = ONE_LARGE_STEP | {"data.train": rows, "loss.routing": "sft", "train.prompts_per_step": 1}
    requests = {}
    for name, (processor, files) in changes.items():
        base = published(name)
        result = train(tmp_path / name, settings | {"student.model": base, "student.processor": processor}).succeeded()
        final = result.folder / "final"
        assert changed_files(final, base) == files
        assert weight_shapes(final).keys() == weight_shapes(base).keys()
        requests |= {name: [final], f"base {name}": [base, None, processor]}

    # Without a config.json, only the folder's own files can tell which video processor InternVL has.
    write_model(*load(published("InternVL3-1B-hf"), lora={"alpha": 2}), tmp_path / "adapter", merge_lora=False)
    four = read_with_transformers_4(tmp_path, requests | {"adapter": [tmp_path / "adapter"]})
    assert_same_logits(four["adapter"], read(tmp_path / "adapter"))

    for name in changes:
        five = read(*requests[name])
        assert four[name]["rope"]["rope_theta"] == five["rope"]["rope_parameters"]["rope_theta"] == 1e6
        assert_reads_as(four[name], four[f"base {name}"])
        assert five["templates"] == four[name]["templates"]
        assert five["unmatched"] == []
        assert_same_logits(four[name], five)
        assert not torch.allclose(four[name]["logits"], four[f"base {name}"]["logits"], atol=2e-2)
    assert four[QWEN_2_5_VL]["rope"]["rope_scaling"]["mrope_section"] == [16, 24, 24]


def train_as_the_oracle_does(folder, base):
    """Take one step on images and videos, check its loss and its weights' shapes, and return the final model."""
    folder.mkdir()
    rows = write_rows_for(("image", "frames"), folder)
    settings = ONE_LARGE_STEP | {
        "student.model": base,
        "data.train": rows,
        "data.shuffle": False,
        "rollout.samples_per_prompt": 2,
        "rollout.max_new_tokens": 3,
        "train.prompts_per_step": 4,
    }
    result = train(folder, settings).succeeded()
    assert "plain path" not in result.output
    metrics, _ = oracle_step(base, base, rows, result.rollouts)
    assert result.steps[0]["loss"] == pytest.approx(metrics["loss"], rel=1e-4)
    assert weight_shapes(result.folder / "final") == weight_shapes(base)
    return result.folder / "final"


def test_qwen3_vl_trains_as_the_oracle_does_and_loads_again(tmp_path, published):
    requests = {}
    five = {}
    for name in ("Qwen3-VL-4B-Instruct", "Qwen3-VL-4B-Instruct-MoE"):
        base = published(name)
        final = train_as_the_oracle_does(tmp_path / name, base)
        assert changed_files(final, base) <= {"config.json"}
        five[name] = read(final)
        assert_reads_as(five[name], read(base))
        requests[name] = [final]
    for name, four in read_with_transformers_4(tmp_path, requests).items():
        assert four["unmatched"] == []
        assert_same_logits(four, five[name])


def test_qwen3_5_trains_as_the_oracle_does_and_loads_again(tmp_path, published):
    """Only transformers 5 reads it, since transformers 4 has no Qwen3.5."""
    base = published("Qwen3.5-0.8B")
    final = train_as_the_oracle_does(tmp_path / "trained", base)
    # It is published without a generation config, and its config.json omits <|im_end|>.
    assert changed_files(final, base) <= {"config.json", "generation_config.json"}
    expected = read(base)
    expected["generation"]["eos_token_id"] = [248044, 248046]
    expected["generation"].pop("_from_model_config", None)
    assert_reads_as(read(final), expected)
