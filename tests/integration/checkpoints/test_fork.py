"""`train.fork_from` goes on in a new folder under new settings, and leaves its parent as it was."""

import shlex
import shutil
from functools import partial

import pytest

from tests.support.checks.checkpoints.forks import (
    EMA,
    assert_an_unchanged_fork_is_the_unbroken_run,
    assert_the_new_settings_apply,
    checkpoint_of,
    from_step,
    origin_of,
    write_forkable_task,
)
from tests.support.checks.checkpoints.resumes import copy_up_to_checkpoint
from tests.support.interruptions import arm, script_accuracies
from tests.support.ranks import run_ranks, train, write_config
from tests.support.runs import assert_identical, snapshot


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    return write_forkable_task(tmp_path_factory.mktemp("task"))


@pytest.fixture(scope="module")
def parent(settings, tmp_path_factory):
    return train(tmp_path_factory.mktemp("parent"), settings).succeeded()


def test_an_unchanged_fork_ends_in_the_weights_of_the_unbroken_run(tmp_path, settings):
    method = EMA | {"student.lora": {"r": 2}, "callbacks": ["tests.support.plugins:Journal"]}
    parent, fork = assert_an_unchanged_fork_is_the_unbroken_run(tmp_path, settings | method, ranks=2)
    assert (fork.folder / "journal.txt").read_text() == (parent.folder / "journal.txt").read_text()


def test_the_new_settings_apply_and_the_old_teachers_score_is_left_out(tmp_path, parent, settings):
    fork = assert_the_new_settings_apply(tmp_path, parent, settings, ranks=1, stage=2)
    assert fork.steps[:2] == parent.steps[:2]
    assert "eval/teacher_accuracy" in parent.evaluations[0]
    assert "eval/teacher_accuracy" not in fork.evaluations[0]
    assert fork.evaluations[0]["eval/accuracy"] == parent.evaluations[0]["eval/accuracy"]


def test_a_fork_that_is_killed_in_its_first_step_needs_its_parent_no_more(tmp_path, parent, settings):
    running = copy_up_to_checkpoint(2, parent, tmp_path / "parent")
    forked = settings | {"train.fork_from": str(running)}
    assert train(tmp_path, forked, prepare=partial(arm, tmp_path, (0, "backward", 1))).status == -9
    shutil.rmtree(running)
    resumed = train(tmp_path, forked).succeeded()
    assert f"is a fork of {running}, after step 2" in resumed.output
    assert_identical(resumed, parent)
    assert "has already finished" in train(tmp_path, forked).succeeded().output


def test_the_flags_in_the_error_for_a_changed_setting_start_a_fork(tmp_path, parent, settings):
    run = copy_up_to_checkpoint(3, parent, tmp_path)
    lower = settings | {"train.learning_rate": 1e-3}
    refusal = train(tmp_path, lower).refused("train.learning_rate was 0.01", "after its step 3")
    flags = shlex.split(refusal.output.rpartition("add: ")[2])
    assert flags == ["--train.fork_from", str(run), "--output_dir", f"{run}-fork"]
    run_ranks(tmp_path, ["train", "--config", write_config(tmp_path, lower), *flags]).succeeded()
    assert (tmp_path / "run-fork/final").exists()


def test_a_fork_has_its_own_patience_and_goes_past_a_callbacks_stop(tmp_path, settings):
    stops = {"callbacks": [{"name": "tests.support.plugins:Journal", "arguments": {"stop_at": 2}}]}
    impatient = settings | stops | {"train.patience": 2, "train.eval_every": 1, "train.steps": 9}
    no_gain = partial(script_accuracies, [0.5] * 9)
    stopped = train(tmp_path / "parent", impatient, prepare=no_gain).succeeded()
    fork = train(tmp_path, impatient | {"train.fork_from": str(stopped.folder)}, prepare=no_gain).succeeded()
    assert origin_of(fork)["step"] == 2
    assert len(fork.steps) == 4


def test_a_share_of_rows_that_were_trained_on_is_refused_and_nothing_is_left(tmp_path, parent, settings):
    before = snapshot(parent.folder)
    changes = {"data.eval": None, "data.eval_fraction": 0.3, "output_dir": str(tmp_path / "new/run")}
    refusal = train(tmp_path, settings | changes | from_step(2, parent))
    refusal.refused("data.eval_fraction would hold out 2 of the training examples", str(checkpoint_of(parent, 2)))
    assert not (tmp_path / "new").exists()
    assert snapshot(parent.folder) == before
