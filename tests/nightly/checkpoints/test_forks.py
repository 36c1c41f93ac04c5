"""Forks on each layout, of each kind of teacher, with other rows, after kills, and of released runs."""

import json
import os
import shutil
import signal
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import pytest
import torch
from safetensors.torch import load_file

from opsd.checkpoints import list_checkpoints
from opsd.teacher import ema as ema_module
from tests.support.checks.checkpoints.forks import (
    EMA,
    assert_an_unchanged_fork_is_the_unbroken_run,
    assert_the_new_settings_apply,
    checkpoint_of,
    from_step,
    origin_of,
    stored_tensors,
    write_forkable_task,
)
from tests.support.checks.checkpoints.resumes import assert_ends_close, copy_up_to_checkpoint
from tests.support.files import FIXTURES, copy_checkpoint, edited_weights, key_ending, read_rows, write_rows
from tests.support.interruptions import script_accuracies, train_until
from tests.support.ranks import TIMEOUT, run_ranks, train
from tests.support.released_draws import draw_as_released
from tests.support.runs import assert_identical, checkpoint_names, final_weights, snapshot, verdicts


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    return write_forkable_task(tmp_path_factory.mktemp("task"))


@pytest.fixture(scope="module")
def parent(settings, tmp_path_factory):
    return train(tmp_path_factory.mktemp("parent"), settings).succeeded()


@pytest.mark.parametrize(
    ("ranks", "changes"),
    [
        (1, {}),
        (1, EMA),
        (1, EMA | {"student.lora": {"r": 2}}),
        (1, {"teacher.model": "live", "teacher.update_every": 3}),
        (2, EMA | {"train.zero_stage": 0}),
        (2, EMA | {"train.zero_stage": 2, "student.dtype": "bfloat16"}),
        (2, EMA | {"train.zero_stage": 3}),
        (2, {"train.zero_stage": 3, "student.lora": {"r": 2}, "data.eval": None, "data.eval_fraction": 0.3}),
    ],
)
def test_an_unchanged_fork_ends_in_the_weights_of_the_unbroken_run(tmp_path, settings, ranks, changes):
    assert_an_unchanged_fork_is_the_unbroken_run(tmp_path, settings | changes, ranks)


@pytest.mark.parametrize(("ranks", "stage"), [(1, 0), (2, 1), (2, 3)])
def test_the_new_settings_apply(tmp_path, parent, settings, ranks, stage):
    assert_the_new_settings_apply(tmp_path, parent, settings, ranks, stage)


def restore_late_on_the_second_rank():
    def restore(ema, checkpoint, restore=ema_module.EMA.restore):
        time.sleep(3 * int(os.environ["RANK"]))
        restore(ema, checkpoint)

    ema_module.EMA.restore = restore


def test_a_fork_waits_for_a_rank_that_is_slow_to_restore(tmp_path, settings):
    parent = train(tmp_path / "parent", settings | EMA).succeeded()
    fork = train(tmp_path, settings | EMA | from_step(2, parent), 2, prepare=restore_late_on_the_second_rank)
    assert_ends_close(fork.succeeded(), parent)


def test_a_fork_of_a_fork_on_another_layout(tmp_path, parent, settings):
    first = train(tmp_path / "first", settings | from_step(1, parent) | {"train.zero_stage": 3}, 2).succeeded()
    second = train(tmp_path / "second", settings | from_step(3, first)).succeeded()
    assert origin_of(second)["run"] == str(first.folder)
    assert_ends_close(second, parent)


def test_a_teacher_that_becomes_an_ema_begins_as_the_student_and_one_that_stays_keeps_its_weights(
    tmp_path, parent, settings
):
    def assert_moves(fork, step, average, rate):
        student = stored_tensors(checkpoint_of(fork, step), "zero/*/fp32.pt")
        expected = {name: (1 - rate) * average[name] + rate * student[name] for name in student}
        found = stored_tensors(checkpoint_of(fork, step), "teacher/*.pt")
        torch.testing.assert_close(found, expected, rtol=0, atol=1e-6)

    first = train(tmp_path / "first", settings | EMA | from_step(2, parent)).succeeded()
    assert_moves(first, 3, stored_tensors(checkpoint_of(parent, 2), "zero/*/fp32.pt"), 0.25)
    faster = EMA | {"teacher.ema_rate": 0.5}
    second = train(tmp_path / "second", settings | faster | from_step(3, first)).succeeded()
    assert_moves(second, 4, stored_tensors(checkpoint_of(first, 3), "teacher/*.pt"), 0.5)
    frozen = train(tmp_path / "frozen", settings | from_step(3, first)).succeeded()
    assert not list(frozen.folder.glob("checkpoints/*/teacher"))


def test_another_batch_size_skips_and_repeats_no_row_also_after_a_resume(tmp_path, parent, settings):
    changes = {"train.prompts_per_step": 5, "train.steps": None, "train.epochs": 2}
    forked = settings | changes | from_step(1, parent)
    train_until(2, tmp_path, forked)
    rollouts = train(tmp_path, forked).succeeded().rollouts[::2]
    assert Counter(rollout["step"] for rollout in rollouts) == {1: 3, 2: 5, 3: 5, 4: 1}
    assert Counter(rollout["id"] for rollout in rollouts) == {f"r{number}": 2 for number in range(7)}
    too_short = forked | {"train.epochs": 0.4}
    train(tmp_path / "short", too_short).refused("3 rows were drawn, and train.epochs gives 3")


def test_other_rows_start_at_their_beginning_and_other_held_out_rows_have_scores_of_their_own(
    tmp_path, parent, settings
):
    rows = [{"id": f"new{number}", "prompt": f"And {number}?"} for number in range(5)]
    changes = {
        "data.train": write_rows(tmp_path / "rows.jsonl", rows),
        "data.eval": write_rows(tmp_path / "held-out.jsonl", read_rows(settings["data.train"])[:2]),
        "data.shuffle": False,
        "train.steps": None,
        "train.epochs": 1,
    }
    forked = settings | changes | from_step(3, parent)
    assert "2 held-out example(s) were training examples of the parent" in train_until(4, tmp_path, forked).output
    fork = train(tmp_path, forked).succeeded()
    assert [rollout["id"] for rollout in fork.rollouts if rollout["step"] > 3][::2] == [row["id"] for row in rows]
    assert [line["step"] for line in fork.evaluations] == [3, 4, 5]
    assert [len(lines) for lines in verdicts(fork.folder).values()] == [2, 2, 2]


def test_another_setting_of_evaluation_leaves_the_parents_scores_out(tmp_path, parent, settings):
    fork = train(tmp_path, settings | {"eval.max_new_tokens": 1} | from_step(3, parent)).succeeded()
    assert "eval.max_new_tokens was 4 and is now 1" in fork.output
    assert [line["step"] for line in fork.evaluations] == [3, 4]


def test_a_held_out_share_never_takes_rows_that_may_have_been_trained_on(tmp_path, settings):
    shared = settings | {"data.eval": None, "data.eval_fraction": 0.3}
    forked = shared | from_step(2, train(tmp_path / "parent", shared).succeeded())
    train(tmp_path, forked | {"seed": 1}).refused("would hold out", "of the training examples")
    edited = [row | {"teacher_prompt": "It is a."} for row in read_rows(settings["data.train"])]
    forked |= {"data.train": write_rows(tmp_path / "edited.jsonl", edited)}
    train(tmp_path, forked).refused("may have been trained on")
    train(tmp_path, forked | {"train.allow_changed_inputs": True}).succeeded()


def test_another_base_is_refused_and_leaves_nothing(tmp_path, parent, settings):
    other = copy_checkpoint(settings["student.model"], tmp_path / "other")
    with edited_weights(other) as weights:
        weights[key_ending(weights, "model.norm.weight")] *= 1.02
    refusal = train(tmp_path, settings | {"student.model": other} | from_step(2, parent), 2)
    refusal.refused("student.model has other weights", "as student.model")
    assert not refusal.folder.exists()


def test_a_start_that_fails_takes_its_charts_and_its_folders_away(tmp_path):
    settings = {"student.model": "/no/such/model", "data.train": "builtin:charts", "output_dir": f"{tmp_path}/a/b"}
    train(tmp_path, settings).refused("student.model")
    assert not (tmp_path / "a").exists()


def test_only_an_unchanged_fork_goes_on_with_its_parents_patience(tmp_path, settings):
    impatient = settings | {"train.patience": 3, "train.eval_every": 1, "train.steps": 9}
    no_gain = partial(script_accuracies, [0.5] * 9)
    stopped = train(tmp_path / "parent", impatient, prepare=no_gain).succeeded()
    assert len(stopped.steps) == 3
    forked = impatient | from_step(2, stopped)
    assert_identical(train(tmp_path / "same", forked, prepare=no_gain).succeeded(), stopped)

    lower = forked | {"train.learning_rate": 1e-3}
    whole = train(tmp_path / "lower", lower, prepare=no_gain).succeeded()
    assert len(whole.steps) == 5
    copy_up_to_checkpoint(3, whole, tmp_path)
    assert_identical(train(tmp_path, lower, prepare=no_gain).succeeded(), whole)


def kill_at_rename(ending):
    """Kill this rank just before a file or a folder gets a name with this ending."""

    def on_event(name, arguments):
        if name == "os.rename" and str(arguments[1]).endswith(ending):
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(on_event)


@pytest.mark.parametrize(
    "name", ["fork.json", "samples", "metrics.jsonl", "step-000002.partial", "step-000002", "config.yaml"]
)
def test_a_kill_as_the_fork_begins_and_a_parent_that_goes_on(tmp_path, parent, settings, name):
    running = copy_up_to_checkpoint(2, parent, tmp_path / "parent")
    forked = settings | {"train.fork_from": str(running)}
    assert train(tmp_path, forked, prepare=partial(kill_at_rename, f"/{name}")).status == -signal.SIGKILL
    shutil.copytree(checkpoint_of(parent, 3), running / "checkpoints/step-000003")
    resumed = train(tmp_path, forked).succeeded()
    assert origin_of(resumed)["step"] == (3 if name == "fork.json" else 2)
    assert_identical(resumed, parent)
    assert not list(resumed.folder.rglob("*.partial"))
    assert checkpoint_names(resumed)[-1] == "step-000004"


def test_a_parent_that_is_running_and_keeps_one_checkpoint(tmp_path, settings):
    long = settings | {"train.steps": 60, "train.keep_checkpoints": 1, "train.keep_best": False, "data.eval": None}
    running = tmp_path / "parent/run"
    with ThreadPoolExecutor() as pool:
        job = pool.submit(train, running.parent, long)
        while not job.done() and not list_checkpoints(running / "checkpoints"):
            time.sleep(0.01)
        fork = train(tmp_path / "fork", long | {"train.fork_from": str(running)}).succeeded()
        parent = job.result(TIMEOUT).succeeded()
    assert not checkpoint_of(parent, origin_of(fork)["step"]).exists()
    assert fork.rollouts == parent.rollouts
    assert final_weights(fork.folder) == final_weights(parent.folder)


def test_a_fork_of_a_run_that_trains_an_adapter_on(tmp_path, settings):
    first = train(tmp_path / "first", settings | {"student.lora": {"r": 2}}).succeeded()
    continued = settings | EMA | {"student.model": str(first.folder)}
    parent, _ = assert_an_unchanged_fork_is_the_unbroken_run(tmp_path, continued, ranks=1)
    earlier_adapter = {"student.model": str(checkpoint_of(first, 1))}
    refusal = train(tmp_path / "other", continued | earlier_adapter | from_step(2, parent))
    refusal.refused("student.model has other weights")


def as_released(folder):
    os.chdir(folder)
    draw_as_released()


@pytest.mark.parametrize("run", ["full", "lora", "routed", "stopped"])
def test_a_fork_of_a_released_run_goes_on_as_that_run_did(tmp_path, run):
    for fixture in ("format-1", "release-0.2.0"):
        shutil.copytree(FIXTURES / fixture, tmp_path, dirs_exist_ok=True)
    before = snapshot(tmp_path / run)
    command = ["train", f"--config={run}/config.yaml", "--student.model=student", f"--train.fork_from={run}"]
    command += ["--data.train=rows.jsonl"] if run in ("full", "lora") else []
    result = run_ranks(tmp_path, [*command, "--output_dir=fork"], prepare=partial(as_released, tmp_path))
    fork = replace(result, folder=tmp_path / "fork").succeeded()
    assert snapshot(tmp_path / run) == before
    assert fork.output.count("CHANGELOG.md") == 1

    if run in ("full", "lora"):
        losses = json.loads((tmp_path / "losses.json").read_text())[run]
    else:
        unbroken = tmp_path / ("routed-unbroken" if run == "routed" else "finished")
        losses = [line["loss"] for line in read_rows(unbroken / "metrics.jsonl") if "loss" in line]
    assert [step["loss"] for step in fork.steps] == pytest.approx(losses, rel=1e-4)
    if run == "stopped":
        found = load_file(fork.folder / "final/adapter_model.safetensors")
        expected = load_file(tmp_path / "finished/final/adapter_model.safetensors")
        torch.testing.assert_close(found, expected, rtol=0, atol=1e-5)
