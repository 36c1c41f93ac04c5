"""Whole runs with quantized models, against the float64 oracle on their dequantized weights."""

import pytest
import torch
from peft import PeftModel

from tests.support.checks.checkpoints.resumes import copy_up_to_checkpoint
from tests.support.checks.commands.eval_command import command
from tests.support.checks.commands.export_command import export
from tests.support.checks.training.runs import oracle_for, take_revealing_step
from tests.support.files import read_rows
from tests.support.gradients import assert_gradients_match, assert_step_matches, gradient_from
from tests.support.oracle import load_plain, oracle_step
from tests.support.quantized import dequantized
from tests.support.ranks import train
from tests.support.runs import assert_identical

QLORA = {"student.lora": {"r": 4, "alpha": 8}, "student.quantization": "nf4"}


def check_nf4_teacher(folder, settings, ranks):
    """Check a step's metrics and gradient against a teacher that holds the dequantized weights."""
    reference = dequantized(settings["teacher.model"], folder / "reference")
    result = take_revealing_step(folder, settings | {"teacher.quantization": "nf4"}, ranks)
    assert "plain path" not in result.output
    oracle = oracle_for(settings | {"teacher.model": reference}, result.rollouts)
    assert_step_matches(result, settings["student.model"], oracle)
    unquantized, _ = oracle_for(settings, result.rollouts)
    assert result.steps[0]["loss"] != pytest.approx(unquantized["loss"], rel=1e-3)


def check_qlora_step(folder, settings, ranks):
    """Check the adapters' gradient, with the quantized base as the teacher."""
    reference = dequantized(settings["student.model"], folder / "reference")
    result = take_revealing_step(folder, settings | QLORA | {"teacher.model": "self"}, ranks)

    # B starts at zero, so the first step leaves A as it was drawn and makes B the revealed gradient.
    adapted = PeftModel.from_pretrained(load_plain(reference), result.folder / "final", is_trainable=True)
    adapted = adapted.double().eval()
    found = {}
    for name, weight in adapted.named_parameters():
        if "lora_B" in name:
            found[name] = gradient_from(weight.detach().clone())
            weight.data.zero_()
    metrics, gradients = oracle_step(reference, reference, settings["data.train"], result.rollouts, student=adapted)
    assert result.steps[0]["loss"] == pytest.approx(metrics["loss"], rel=1e-4)
    assert_gradients_match(found, {name: gradients[name] for name in found})


def check_resuming_export_and_evaluation(folder, settings, ranks):
    """Train a quantized student for two steps and merge it. Every other way to that model must give the same."""
    settings = settings | {"train.steps": 2, "train.save_every": 1, "train.learning_rate": 0.03}
    settings |= {"student.lora": {"r": 4, "merge": True}, "data.eval": settings["data.train"], "eval.teachers": True}
    unbroken = train(folder / "unbroken", settings, ranks).succeeded()

    copy_up_to_checkpoint(1, unbroken, folder / "resumed")
    assert_identical(train(folder / "resumed", settings, ranks).succeeded(), unbroken)

    checkpoint = unbroken.folder / "checkpoints/step-000002"
    export(folder, checkpoint, folder / "exported", "--merge-lora").succeeded()
    exported = load_plain(folder / "exported").state_dict()
    torch.testing.assert_close(exported, load_plain(unbroken.folder / "final").state_dict(), rtol=0, atol=1e-6)

    during_run = read_rows(max(unbroken.folder.glob("verdicts/step*.jsonl")))
    # A merged model rounds otherwise, unless it is nf4 in float32.
    is_exact = settings.get("student.quantization") == "nf4" and "student.dtype" not in settings
    for model in (checkpoint, unbroken.folder / "final") if is_exact else (checkpoint,):
        command("eval", folder / "unbroken", settings, "--checkpoint", model).succeeded()
        replies = {row["id"]: row["text"] for row in read_rows(unbroken.folder / "predictions.jsonl")}
        assert replies == {row["id"]: row["text"] for row in during_run}
