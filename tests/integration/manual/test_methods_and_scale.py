"""The examples that open the manual's pages on methods and scale, run as they are written with tiny models."""

import json
import re

import pytest
import torch
from safetensors.torch import load_file

from tests.support.files import REPOSITORY, read_rows
from tests.support.how_to import run_command, run_example
from tests.support.tokenizer_pairs import byte_level_tokenizer, model_over

STUDENT = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEACHER = "HuggingFaceTB/SmolLM2-360M-Instruct"


@pytest.fixture
def models(student, teacher):
    return {STUDENT: student, TEACHER: teacher}


def steps_of(run_folder):
    return [line for line in read_rows(run_folder / "metrics.jsonl") if "loss" in line]


def values_of(metric, steps):
    return [step[metric] for step in steps]


def test_plugins(tmp_path, models):
    # A random teacher is never confident, so it needs a lower threshold.
    run_example("plugins", tmp_path, models | {"threshold: 0.3": "threshold: 0.03"})

    steps = steps_of(tmp_path / "runs/confident")
    assert values_of("step", steps) == [1, 2, 3]
    for step in steps:
        assert 0 < step["custom/confident"] < 1
        assert 0 < step["loss"] < step["kl/forward"]

    # The rest of the page adds a plug-in of each other kind to the same file.
    page = (REPOSITORY / "docs/plugins.md").read_text()
    source = "\n\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL))
    (tmp_path / "my_loss.py").write_text(source.replace("teacher_size: int = 960", "teacher_size: int = 48"))
    flags = [
        "--output_dir runs/all --train.steps 1 --data.train '{path: prompts.jsonl, defaults: {answer: heat}}'",
        "--loss.objectives.confident.name my_loss:Matching --loss.objectives.confident.arguments null",
        "--loss.token_weights my_loss:by_disagreement --teacher.context my_loss:with_answer",
        "--callbacks my_loss:BestLoss",
    ]
    run_command(f"opsd train --config run.yaml {' '.join(flags)}", tmp_path)

    (step,) = steps_of(tmp_path / "runs/all")
    assert step["custom/best_loss"] == step["loss"] > 0
    assert torch.load(tmp_path / "runs/all/objectives.pt")["confident"]["projector.weight"].shape == (48, 32)


def test_switching(tmp_path, models):
    run_example("switching", tmp_path, models)

    steps = steps_of(tmp_path / "runs/opsd")
    assert values_of("learning_rate", steps) == pytest.approx([1e-4, 2e-4 / 3, 1e-4 / 3])
    adapter = json.loads((tmp_path / "runs/opsd/final/adapter_config.json").read_text())
    assert (adapter["r"], adapter["lora_alpha"]) == (16, 32)


def test_planning(tmp_path, student, teacher):
    (plan,) = run_example("planning", tmp_path, {"Qwen/Qwen3-8B": student, "Qwen/Qwen3-32B": teacher, "4096": 64})

    assert re.search(r"^cuda:0-7 .*^auto is --.*^It fits: [\d.]+ of 80 GB, on 8 rank", plan, re.MULTILINE | re.DOTALL)
    assert not (tmp_path / "runs").exists()


def test_methods(tmp_path, models):
    run_example("methods", tmp_path, models)

    for direction in ("reverse", "forward"):
        steps = steps_of(tmp_path / f"runs/{direction}_kl")
        assert len(steps) == 3
        assert values_of("loss", steps) == pytest.approx(values_of(f"kl/{direction}", steps), rel=1e-4)


def test_resuming(tmp_path, models):
    run_example("resuming", tmp_path, models)

    parent = steps_of(tmp_path / "runs/first")
    fork = steps_of(tmp_path / "runs/lower")
    assert values_of("learning_rate", parent) == [1e-3] * 4
    assert values_of("learning_rate", fork) == [1e-3, 1e-3, 1e-4, 1e-4]
    assert fork[:2] == parent[:2]
    assert (tmp_path / "model/model.safetensors").exists()


def test_adapters(tmp_path, models):
    run_example("adapters", tmp_path, models)

    assert values_of("step", steps_of(tmp_path / "runs/distilled")) == [1, 2, 3]
    first = load_file(tmp_path / "runs/sft/final/adapter_model.safetensors")
    second = load_file(tmp_path / "runs/distilled/final/adapter_model.safetensors")
    assert first.keys() == second.keys()
    assert any(not first[name].equal(second[name]) for name in first)
    adapter = json.loads((tmp_path / "runs/distilled/final/adapter_config.json").read_text())
    assert adapter["base_model_name_or_path"] == models[STUDENT]


def test_quantization(tmp_path, models):
    run_example("quantization", tmp_path, models)

    final = tmp_path / "runs/qlora/final"
    assert (final / "adapter_model.safetensors").exists()
    assert "nf4" in json.loads((final / "opsd_quantization.json").read_text()).values()


def test_tokenizers(tmp_path, teacher):
    student = model_over(tmp_path / "student", byte_level_tokenizer())
    _, checked, _ = run_example("tokenizers", tmp_path, {"openai-community/gpt2": student, TEACHER: teacher})

    assert re.search(r"The student's \d+ tokens: \|I.*\n.*The teacher's \d+ tokens: \|I", checked)
    steps = steps_of(tmp_path / "runs/gpt2")
    assert len(steps) == 3
    for step in steps:
        assert 0 < step["alignment/exact"] <= 1
        assert 0 <= step["alignment/unmatched"] < 1
        assert 0 <= step["alignment/unreached"] < 1
