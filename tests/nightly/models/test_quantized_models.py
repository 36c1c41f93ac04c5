"""Quantized models of each family, in each layout, and with real weights."""

import json

import pytest
import torch

from opsd.batching import pack
from tests.support import architectures, peaks
from tests.support.checks.commands.export_command import export
from tests.support.checks.commands.plan_command import FIXED, planned, wide_settings
from tests.support.checks.models.quantized_models import LORA, QLORA, check_student
from tests.support.checks.training.quantized_runs import (
    check_nf4_teacher,
    check_qlora_step,
    check_resuming_export_and_evaluation,
)
from tests.support.checks.training.runs import layout, write_text_task
from tests.support.families import BUILDERS
from tests.support.files import write_rows, write_rows_for
from tests.support.parts import make_groups, make_models
from tests.support.quantized import dequantized, held_bytes, needs_bitsandbytes, saved_by_bitsandbytes
from tests.support.ranks import run_ranks, train, write_config

pytestmark = needs_bitsandbytes

SMOLLM2 = {
    "student.model": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "student.dtype": "bfloat16",
    "teacher.model": "HuggingFaceTB/SmolLM2-360M-Instruct",
}


@pytest.fixture(scope="module")
def text_task(base, tmp_path_factory):
    return base | write_text_task(tmp_path_factory.mktemp("task")) | {"rollout.samples_per_prompt": 2}


@pytest.mark.parametrize("name", BUILDERS)
def test_each_family(tmp_path, monkeypatch, name):
    checkpoint = BUILDERS[name][0](tmp_path / "base")
    rows = write_rows_for((), tmp_path)
    settings = QLORA | {"student.freeze": ["vision_tower", "projector"]}
    models = check_student(tmp_path, checkpoint, dequantized(checkpoint, tmp_path / "nf4"), rows, settings, monkeypatch)
    assert models.student.network.capabilities.packs_samples == (name != "gemma3")


@pytest.mark.parametrize("model_type", ["opt", "phi3", "mixtral", "deepseek_v3", "lfm2", "mamba"])
def test_other_architectures_on_the_plain_path(tmp_path, monkeypatch, model_type):
    checkpoint = architectures.text(tmp_path / "base", model_type)
    rows = write_rows_for((), tmp_path)
    # PEFT refuses Mamba's out_proj.
    settings = QLORA | {"student.lora": {"r": 2, "target_modules": ["in_proj"] if model_type == "mamba" else None}}
    check_student(tmp_path, checkpoint, dequantized(checkpoint, tmp_path / "nf4"), rows, settings, monkeypatch)


@pytest.mark.parametrize("name", ["llava_onevision", "qwen3_vl", "qwen3_moe"])
def test_a_saved_checkpoint_keeps_its_values_also_in_its_tower(tmp_path, monkeypatch, name):
    checkpoint = BUILDERS[name][0](tmp_path / "base")
    saved = saved_by_bitsandbytes(checkpoint, tmp_path / "saved", "nf4")
    reference = dequantized(checkpoint, tmp_path / "nf4", only_decoder=False)
    rows = write_rows_for(() if name == "qwen3_moe" else ("image",), tmp_path)
    check_student(tmp_path, saved, reference, rows, LORA, monkeypatch)


@pytest.mark.parametrize(("quantization", "tolerance"), [("nf4", 1e-4), ("int8", 0.06)])
def test_layers_compiled_by_inductor(text_task, tmp_path, monkeypatch, quantization, tolerance):
    checkpoint = text_task["student.model"]
    reference = dequantized(checkpoint, tmp_path / "reference", quantization)
    settings = LORA | {"student.quantization": quantization, "train.compile": True}
    settings |= {"train.activation_checkpointing": True}
    rows = text_task["data.train"]
    models = check_student(tmp_path, checkpoint, reference, rows, settings, monkeypatch, tolerance=tolerance)
    assert models.student.network.halves is not None
    assert models.rollout_engine.runner.decoding.is_compiled


@pytest.mark.parametrize(
    "settings",
    [layout(0), layout(1), layout(2), layout(3), {"teacher.offload": True}, {"train.sequence_parallel_size": 2}],
    ids=["DDP", "ZeRO-1", "ZeRO-2", "ZeRO-3", "offloaded", "sequence parallel"],
)
def test_an_nf4_teacher_on_two_ranks(base, tmp_path, settings):
    check_nf4_teacher(tmp_path, base | settings, ranks=2)


@pytest.mark.parametrize("stage", [0, 1, 2])
@pytest.mark.parametrize("backbone", ["auto", "plain"])
def test_qlora_on_two_ranks(base, tmp_path, stage, backbone):
    settings = {"train.activation_checkpointing": True, "train.backbone": backbone, "rollout.samples_per_prompt": 2}
    check_qlora_step(tmp_path, base | layout(stage, 125) | settings, ranks=2)


@pytest.mark.parametrize("quantization", ["nf4", "int8"])
@pytest.mark.parametrize("stage", [0, 2])
def test_bfloat16_with_an_ema_teacher_resumes_on_two_ranks(text_task, tmp_path, stage, quantization):
    settings = {"student.quantization": quantization, "student.dtype": "bfloat16", "teacher.model": "ema"}
    check_resuming_export_and_evaluation(tmp_path, text_task | layout(stage) | settings, ranks=2)


def test_a_saved_student_resumes_and_exports(text_task, tmp_path):
    saved = saved_by_bitsandbytes(text_task["student.model"], tmp_path / "saved", "int8")
    check_resuming_export_and_evaluation(tmp_path, text_task | {"student.model": saved}, ranks=1)


def test_a_qlora_run_goes_on_as_the_model_that_it_trained(text_task, tmp_path):
    """Its checkpoint, its adapter and its merged weights are one teacher to a student that is that adapter."""
    settings = text_task | QLORA | {"train.learning_rate": 0.03, "train.save_every": 1}
    first = train(tmp_path / "first", settings).succeeded().folder
    export(tmp_path, first, tmp_path / "merged", "--merge-lora").succeeded()
    teachers = {"checkpoint": first / "checkpoints/step-000001", "adapter": first, "merged": tmp_path / "merged"}
    rows = write_rows(tmp_path / "rows.jsonl", [{"prompt": "What?"}])
    losses = {}
    for name, teacher in (teachers | {"base": text_task["student.model"]}).items():
        sides = {"student.model": str(first), "teacher.model": str(teacher)}
        sides |= {"data.train": rows, "train.prompts_per_step": 1, "teacher.offload": name == "checkpoint"}
        losses[name] = train(tmp_path / f"taught by {name}", text_task | sides).succeeded().steps[0]["loss"]
    assert losses.pop("base") > 1e-3
    assert losses == pytest.approx(dict.fromkeys(teachers, 0), abs=1e-6)


def test_the_plan_suggests_nothing_that_quantized_weights_rule_out(tmp_path):
    settings = wide_settings(tmp_path) | FIXED | QLORA | {"teacher.quantization": "nf4"}
    memory = 0.85 * planned(tmp_path, settings)["peak_gb"]
    change = planned(tmp_path, settings, 8, memory)["suggestion"]["settings"]
    assert planned(tmp_path, settings | change, 8, memory)["fits"]


@pytest.mark.parametrize("quantization", ["nf4", "int8"])
def test_smollm2_as_a_teacher_keeps_the_packed_path_and_most_of_its_distribution(tmp_path, quantization):
    rows = write_rows(tmp_path / "rows.jsonl", [{"prompt": "Why is the sky blue?"}])
    sizes = []
    logprobs = []
    for setting in (None, quantization):
        models = make_models(SMOLLM2["student.model"], SMOLLM2 | {"teacher.quantization": setting})
        teacher = models.teachers["teacher"].backbone
        assert teacher.capabilities.packs_samples
        reply = teacher.family.tokenizer.encode("The sky is blue because air scatters short waves more than long ones.")
        with torch.no_grad():
            hidden = teacher(packed=pack([(make_groups(models, rows)[0].student, [tuple(reply)])]))
        logprobs.append(teacher.head.logits(hidden).log_softmax(-1))
        sizes.append(held_bytes(teacher))
    divergence = (logprobs[0].exp() * (logprobs[0] - logprobs[1])).sum(-1).mean()
    print(f"\n{quantization}: {sizes[1] / 1e6:.1f} of {sizes[0] / 1e6:.1f} MB, KL {divergence:.3f}")
    assert sizes[1] <= {"nf4": 0.5, "int8": 0.6}[quantization] * sizes[0]
    assert 0 < divergence < {"nf4": 0.4, "int8": 0.1}[quantization]


def test_the_plan_for_a_4_bit_smollm2_teacher_is_within_15_percent(tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", [{"prompt": "Why is the sky blue?"}])
    settings = SMOLLM2 | LORA | {"teacher.quantization": "nf4", "data.train": rows, "train.prompts_per_step": 1}
    settings |= {"rollout.min_new_tokens": 8, "rollout.max_new_tokens": 8, "train.steps": 2, "train.save_every": 0}
    held = held_bytes(make_models(SMOLLM2["student.model"], settings).teachers["teacher"].backbone)
    (device,) = planned(tmp_path, settings, 1)["devices"]
    planned_bytes = device["parts_gb"]["teachers"] * 1e9
    print(f"\nThe teacher: planned {planned_bytes / 1e6:.1f} MB, held {held / 1e6:.1f} MB")
    assert planned_bytes == pytest.approx(held, rel=0.15)

    # The student is in float32, since weights that need no conversion stay mapped from their file, unseen.
    settings |= {"student.dtype": "float32", "teacher.dtype": "bfloat16"}
    result = run_ranks(tmp_path, ["train", "--config", write_config(tmp_path, settings)], prepare=peaks.record)
    peak = json.loads((result.succeeded().folder / "peak.json").read_text())
    print(f"The run: planned {peak['planned'] / 1e6:.0f} MB, measured {peak['measured'] / 1e6:.0f} MB")
    assert peak["planned"] == pytest.approx(peak["measured"], rel=0.15)
