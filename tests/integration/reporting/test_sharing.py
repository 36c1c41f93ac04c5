"""A run beside its caller's W&B, and what it leaves to be shared."""

import logging
import os
import sys

import pytest
import wandb

from opsd.reporting import wandb_run
from opsd.reporting.wandb_run import WandbRun
from tests.support.parts import make_config
from tests.support.ranks import run_ranks, train
from tests.support.wandb_files import history, records


@pytest.fixture(autouse=True)
def fresh_wandb(monkeypatch):
    for name in ("exit", "excepthook"):
        monkeypatch.setattr(sys, name, getattr(sys, name))
    wandb.teardown()
    yield
    wandb.teardown()


def log_a_step(folder, run_id, mode="offline"):
    run = WandbRun(make_config({"output_dir": str(folder), "logging.wandb": mode}), run_id)
    run.log(1, {"loss": 0.5})
    run.finish(failed=False)


def logged(folder, run_id, name):
    (file,) = folder.glob(f"wandb/offline-run-*/run-{run_id}.wandb")
    return [row[name] for row in history(file) if name in row]


def process_state():
    return dict(os.environ), sys.exit, sys.excepthook, logging.raiseExceptions, wandb.run


def test_the_callers_run_goes_on(tmp_path):
    with wandb.init(id="caller", dir=tmp_path):
        wandb.log({"mine": 1})
        before = process_state()
        log_a_step(tmp_path, "opsd")
        assert process_state() == before
        wandb.log({"mine": 2})
    wandb.teardown()
    assert logged(tmp_path, "caller", "mine") == [1, 2] and logged(tmp_path, "caller", "loss") == []
    assert logged(tmp_path, "opsd", "loss") == [0.5]


def test_the_callers_run_of_the_same_id_gets_the_metrics_and_stays_open(tmp_path):
    with wandb.init(id="trial", dir=tmp_path):
        log_a_step(tmp_path, "trial")
        wandb.log({"mine": 1})
    wandb.teardown()
    assert logged(tmp_path, "trial", "loss") == [0.5] and logged(tmp_path, "trial", "mine") == [1]


def test_the_callers_run_survives_a_failure_to_go_online(tmp_path, monkeypatch):
    def init(mode, **options):
        run = real_init(mode="offline", **options)  # this takes the id, as an attempt that fails does
        if mode == "online":
            raise wandb.errors.CommError("no route")
        return run

    real_init = wandb.init
    with wandb.init(id="caller", dir=tmp_path):
        monkeypatch.setattr(wandb, "init", init)
        monkeypatch.setattr(wandb_run, "_logged_in", lambda: True)
        log_a_step(tmp_path, "opsd", "online")
        wandb.log({"mine": 1})
    wandb.teardown()
    assert logged(tmp_path, "caller", "mine") == [1] and logged(tmp_path, "opsd-offline", "loss") == [0.5]


def test_without_a_callers_run_nothing_is_left_behind(tmp_path):
    before = process_state()
    log_a_step(tmp_path, "opsd")
    assert process_state() == before and logged(tmp_path, "opsd", "loss") == [0.5]


def judge(api_key, password):
    assert api_key.startswith("made-up") and password.startswith("made-up")
    return lambda completions: [float(number % 2) for number in range(len(completions))]


def pass_a_key_on_the_command_line():
    sys.argv = ["script.py", "--key", "made-up-flag"]


def test_a_run_resumes_with_new_keys_and_shares_none(tmp_path, base):
    def settings(number):
        arguments = {"api_key": f"made-up-literal-{number}", "password": {"from_env": "JUDGE_PASSWORD"}}
        return base | {
            "reward.functions": {"name": f"{__name__}:judge", "arguments": arguments},
            "logging.wandb": "offline",
            "train.steps": number,
            "train.prompts_per_step": 1,
        }

    for number in (1, 2):
        environment = {"JUDGE_PASSWORD": f"made-up-variable-{number}"}
        result = train(tmp_path, settings(number), environment=environment, prepare=pass_a_key_on_the_command_line)
        assert "made-up" not in result.succeeded().output
    assert "Resuming after step 1" in result.output
    run_ranks(tmp_path, ["export", str(result.folder), str(result.folder / "exported")]).succeeded()

    contents = {path: path.read_bytes() for path in result.folder.rglob("*") if path.is_file()}
    assert {path.name for path, data in contents.items() if b"made-up" in data} == {"config.yaml", "checkpoint.json"}
    assert not any(b"made-up-variable" in data for data in contents.values())
    for file in result.folder.glob("wandb/offline-run-*/*.wandb"):
        assert any("(hidden)" in str(record.run.config) for record in records(file))
