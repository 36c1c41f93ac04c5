import tempfile

import pytest
import wandb

from opsd.reporting import wandb_run
from opsd.reporting.wandb_run import WandbRun
from tests.support.parts import make_config


@pytest.mark.parametrize("server_step", [2, 5], ids=["the server is behind the checkpoint", "it is ahead"])
def test_online_the_same_run_gets_only_the_steps_that_it_lacks(monkeypatch, server_step):
    run, steps, options = FakeRun(), [], {}
    run.step, run.log = server_step, lambda _, step: steps.append(step)
    monkeypatch.setattr(wandb, "init", lambda **given: options.update(given) or run)
    monkeypatch.setattr(wandb_run, "_logged_in", lambda: True)
    resumed = WandbRun(make_config({"logging.wandb": "online"}), "same", [{"step": n, "loss": 1} for n in (1, 2, 3)])
    for step in (4, 5, 6):
        resumed.log(step, {"loss": 1})
    resumed.finish(failed=False)
    assert (options["id"], options["resume"], steps) == ("same", "allow", list(range(server_step, 7)))


class FakeRun:
    dir, url = tempfile.gettempdir(), "somewhere"
    step = 0

    def finish(self, exit_code):
        pass

    def log(self, *_, **__):
        raise BrokenPipeError("the service died")


@pytest.mark.parametrize(
    ("setting", "variable", "logged_in", "reachable", "attempts"),
    [
        ("auto", "", True, True, ["online"]),
        ("auto", "", False, True, ["offline"]),
        ("auto", "offline", True, True, ["offline"]),
        ("auto", "disabled", True, True, []),
        ("online", "", False, True, ["offline"]),
        ("online", "", True, False, ["online", "offline"]),
        ("disabled", "online", True, True, []),
    ],
)
def test_the_mode(monkeypatch, setting, variable, logged_in, reachable, attempts):
    modes = []

    def init(mode, **_):
        modes.append(mode)
        if mode == "online" and not reachable:
            raise wandb.errors.CommError("no route")
        return FakeRun()

    monkeypatch.setenv("WANDB_MODE", variable)
    monkeypatch.setattr(wandb, "init", init)
    monkeypatch.setattr(wandb_run, "_logged_in", lambda: logged_in)
    WandbRun(make_config({"logging.wandb": setting}), "id").finish(failed=False)
    assert modes == attempts


def test_a_failure_is_said_once_and_the_run_goes_on(monkeypatch, caplog):
    monkeypatch.setattr(wandb, "init", lambda **_: FakeRun())
    run = WandbRun(make_config({"logging.wandb": "offline"}), "id")
    for step in (1, 2):
        run.log(step, {"loss": 1.0})
    run.finish(failed=False)
    assert caplog.text.count("W&B cannot log: the service died") == 1


@pytest.mark.parametrize(
    ("setting", "metric"), [("data.eval", "eval/divergence"), ("eval.retain", "eval/drift")], ids=["prompts", "retain"]
)
def test_a_step_is_sent_together_with_its_evaluation_without_accuracy(monkeypatch, setting, metric):
    run = FakeRun()
    sent = []
    run.log = lambda metrics, step: sent.append((step, metrics))
    monkeypatch.setattr(wandb, "init", lambda **_: run)
    logger = WandbRun(make_config({"logging.wandb": "offline", setting: "prompts.jsonl"}), "id", steps=1)
    logger.log(1, {"loss": 1})
    logger.log(1, {metric: 0.5})
    logger.finish(failed=True)
    assert sent == [(1, {"loss": 1, metric: 0.5})]
