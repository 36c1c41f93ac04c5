"""Checks of `eval/divergence` and `eval/drift` that the short suite and the nightly one share."""

from pathlib import Path

import pytest

from tests.support.files import read_rows, write_rows
from tests.support.held_out_oracle import naive_divergence, naive_drift

OTHER_PROMPTS = ["Name a river.", "Why is the sky blue, and not green?", "Hi"]


def without_answers(rows):
    """Copy the rows without their answers. The copy lies beside them, since their images' paths are relative."""
    prompts = [{key: value for key, value in row.items() if key != "answer"} for row in read_rows(rows)]
    return write_rows(Path(rows).with_name("prompts.jsonl"), prompts)


def measured_run(base, folder):
    """Return the settings of two large steps, which are measured on prompts alone and on three from another task."""
    folder.mkdir(exist_ok=True)
    return base | {
        "data.eval": without_answers(base["data.train"]),
        "eval.retain": write_rows(folder / "retain.jsonl", [{"prompt": prompt} for prompt in OTHER_PROMPTS]),
        "rollout.samples_per_prompt": 1,
        "rollout.max_new_tokens": 4,
        "train.steps": 2,
        "train.prompts_per_step": 3,
        "train.learning_rate": 0.02,
    }


def naive_metrics(settings, model, initial=None, teacher=None, **loss):
    """Return what an evaluation of `model` should give. The other models are by default those of the settings."""
    initial = initial or settings["student.model"]
    teacher = teacher or settings["teacher.model"]
    tokens = settings["rollout.max_new_tokens"]
    return {
        "eval/divergence": naive_divergence(model, teacher, settings["data.eval"], tokens, **loss),
        "eval/drift": naive_drift(model, initial, settings["eval.retain"], tokens),
    }


def assert_measured_naively(evaluation, expected):
    logged = {name: value for name, value in evaluation.items() if name.startswith("eval/")}
    assert logged == pytest.approx(expected, rel=2e-4, abs=0)


def assert_run_is_measured_naively(result, settings, **loss):
    """Check the evaluations before and after training. The run's final/ must hold whole weights."""
    first = result.evaluations[0]
    last = result.evaluations[-1]
    assert first["eval/drift"] == 0 and last["eval/drift"] > 1e-4
    assert_measured_naively(first, naive_metrics(settings, settings["student.model"], **loss))
    assert_measured_naively(last, naive_metrics(settings, result.folder / "final", **loss))
