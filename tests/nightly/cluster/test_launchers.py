"""Real launchers on one node: their flags, an error under one, and one that is signalled or killed."""

import json
import signal
import time

import psutil
import pytest

from tests.support.checks.cluster.launched_runs import ACCELERATE, TWO_STEPS, assert_same_run
from tests.support.ranks import TIMEOUT, Result, launch, launched, train
from tests.support.runs import checkpoint_names


@pytest.fixture(scope="module")
def settings(base):
    return base | TWO_STEPS


@pytest.fixture(scope="module")
def alone(settings, tmp_path_factory):
    return train(tmp_path_factory.mktemp("alone"), settings).succeeded()


def test_stage_0_on_ranks_that_use_deepspeed_started(tmp_path, settings, alone):
    launcher = [*ACCELERATE, "--use_deepspeed", "--num_processes", "2"]
    assert_same_run(launch(tmp_path, launcher, settings | {"train.zero_stage": 0}).succeeded(), alone, "plain")


def test_a_deepspeed_file_sets_the_stage_and_an_error_during_training_is_said_once(tmp_path, settings, alone):
    """A file lies where the checkpoints belong, so the run fails once it has taken both steps."""
    (tmp_path / "run").mkdir()
    (tmp_path / "run/checkpoints").write_text("")
    (tmp_path / "ds.json").write_text(json.dumps({"zero_optimization": {"stage": 3}}))
    launcher = [*ACCELERATE, "--use_deepspeed", "--num_processes", "2", "--deepspeed_config_file", tmp_path / "ds.json"]
    result = launch(tmp_path, launcher, settings)
    assert result.status != 0
    assert result.output.count("error: output_dir: cannot write to") == 1, result.output
    assert_same_run(result, alone, "DeepSpeed ZeRO-3")


@pytest.mark.parametrize(
    ("launcher", "number"),
    [(ACCELERATE, signal.SIGINT), (["torchrun", "--nproc_per_node", "2"], signal.SIGKILL)],
    ids=["Ctrl-C to accelerate", "SIGKILL to torchrun"],
)
def test_ranks_save_and_leave_with_their_launcher(tmp_path, base, launcher, number):
    settings = base | {"train.steps": 100_000, "train.save_every": 0, "train.cpu_threads": 1}
    with launched(tmp_path, launcher, settings) as job:
        output = ""
        while "step 1/" not in output:
            line = job.stdout.readline()
            assert line, output
            output += line
        ranks = psutil.Process(job.pid).children()
        time.sleep(0.3)
        job.send_signal(number)
        try:
            result = Result(0, output + job.communicate(timeout=TIMEOUT)[0], tmp_path / "run")
        finally:
            for rank in filter(psutil.Process.is_running, ranks):
                rank.kill()
    step = result.steps[-1]["step"]
    assert checkpoint_names(result) == [f"step-{step:06d}"], result.output
    assert len(train(tmp_path, settings | {"train.steps": step + 1}).succeeded().steps) == step + 1
