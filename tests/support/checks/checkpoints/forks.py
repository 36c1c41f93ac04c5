"""Short runs to fork, and the checks that a fork must pass."""

import json

import pytest
import torch

from opsd.checkpoints import read_manifest
from tests.support.checks.training.runs import write_text_task
from tests.support.oracle import oracle_step
from tests.support.ranks import run_ranks, train
from tests.support.runs import assert_identical, snapshot

EMA = {"teacher.model": "ema", "teacher.ema_rate": 0.25}


def write_forkable_task(folder):
    """Return the settings of four steps on text, which depend on all of the optimizer's state and are all saved."""
    task = write_text_task(folder)
    return task | {
        "data.eval": task["data.train"],
        "rollout.samples_per_prompt": 2,
        "rollout.max_new_tokens": 4,
        "train.steps": 4,
        "train.prompts_per_step": 3,
        "train.learning_rate": 1e-2,
        "train.adam_epsilon": 1e-3,
        "train.weight_decay": 0.1,
        "train.lr_schedule": "cosine",
        "train.save_every": 1,
        "train.keep_checkpoints": 9,
        "train.eval_every": 2,
    }


def checkpoint_of(result, step):
    return result.folder / f"checkpoints/step-{step:06d}"


def from_step(step, result):
    return {"train.fork_from": str(checkpoint_of(result, step))}


def origin_of(result):
    return json.loads((result.folder / "fork.json").read_text())


def stored_tensors(checkpoint, pattern):
    """Read the tensors of the files that match, by the names of their weights."""
    tensors = {}
    for path in checkpoint.glob(pattern):
        content = torch.load(path)
        if isinstance(content, dict):
            tensors[path.parent.name] = content["param"].double()
        else:
            tensors[path.stem] = content.double()
    assert tensors
    return tensors


def assert_an_unchanged_fork_is_the_unbroken_run(folder, settings, ranks):
    """Train, fork the run after step 2, and compare logs and weights bit for bit."""
    parent = train(folder / "parent", settings, ranks).succeeded()
    before = snapshot(parent.folder)
    fork = train(folder / "fork", settings | from_step(2, parent), ranks).succeeded()
    assert_identical(fork, parent)
    assert snapshot(parent.folder) == before
    assert origin_of(fork) == {"run": str(parent.folder), "checkpoint": str(checkpoint_of(parent, 2)), "step": 2}
    assert f"Forking after step 2, from {checkpoint_of(parent, 2)}. It changes nothing" in fork.output
    wandb_ids = [read_manifest(checkpoint_of(run, 4)).run.wandb_id for run in (parent, fork)]
    assert wandb_ids[0] != wandb_ids[1]
    return parent, fork


def assert_the_new_settings_apply(folder, parent, settings, ranks, stage):
    """Fork after step 2 with everything changed, and check step 3 against the oracle and against AdamW on paper."""
    betas = (0.5, 0.75)
    changes = {
        "teacher.model": settings["student.model"],
        "loss.beta": 1.0,
        "loss.temperature": 2.0,
        "rollout.samples_per_prompt": 3,
        "rollout.max_new_tokens": 2,
        "train.prompts_per_step": 2,
        "train.steps": 3,
        "train.learning_rate": 0.03,
        "train.lr_schedule": "linear",
        "train.adam_betas": list(betas),
        "train.adam_epsilon": 1e-2,
        "train.weight_decay": 0.5,
        "train.max_grad_norm": 0,
        "train.zero_stage": stage,
    }
    fork = train(folder, settings | changes | from_step(2, parent), ranks).succeeded()
    assert "train.learning_rate was 0.01 and is now 0.03" in fork.output

    samples = [rollout for rollout in fork.rollouts if rollout["step"] == 3]
    parents_next_rows = [rollout["id"] for rollout in parent.rollouts if rollout["step"] == 3][::2]
    assert [sample["id"] for sample in samples] == [row for row in parents_next_rows[:2] for _ in range(3)]
    assert max(len(sample["completion_ids"]) for sample in samples) == 2

    student = folder / "step-2"
    run_ranks(folder, ["export", str(checkpoint_of(parent, 2)), str(student)]).succeeded()
    metrics, gradients = oracle_step(student, changes["teacher.model"], settings["data.train"], samples, 1.0, 2.0)
    assert fork.steps[2]["loss"] == pytest.approx(metrics["loss"], rel=2e-4)

    states = ("fp32", "exp_avg", "exp_avg_sq")
    weights, means, squares = (stored_tensors(checkpoint_of(parent, 2), f"zero/*/{state}.pt") for state in states)
    found = {state: stored_tensors(checkpoint_of(fork, 3), f"zero/*/{state}.pt") for state in states}
    rate = 0.03 * (1 - 2 / 3)
    for name, weight in weights.items():
        oracles_name = name.replace("network.decoder.", "model.").replace("head.", "lm_head.")
        gradient = gradients[oracles_name]
        mean = betas[0] * means[name] + (1 - betas[0]) * gradient
        square = betas[1] * squares[name] + (1 - betas[1]) * gradient**2
        update = (mean / (1 - betas[0] ** 3)) / ((square / (1 - betas[1] ** 3)).sqrt() + 1e-2)
        decay = 0.5 if weight.ndim > 1 else 0
        expected = {"fp32": weight * (1 - rate * decay) - rate * update, "exp_avg": mean, "exp_avg_sq": square}
        for state in states:
            torch.testing.assert_close(found[state][name], expected[state], rtol=1e-3, atol=2e-6)
    return fork
