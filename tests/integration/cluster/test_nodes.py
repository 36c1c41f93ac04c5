"""Real launchers: two of them as two nodes, and one that is signalled or killed."""

import os
import signal
import time
from contextlib import ExitStack, contextmanager

import psutil
import pytest
import torch.distributed as dist

from tests.support.ranks import TIMEOUT, Result, free_port, launched, train
from tests.support.runs import assert_close, assert_identical, checkpoint_names

ACCELERATE = ["accelerate", "launch"]


@contextmanager
def two_nodes(folder, settings):
    port, settings = free_port(), settings | {"train.cpu_threads": 1}
    nodes = [*ACCELERATE, "--use_deepspeed", "--deepspeed_multinode_launcher", "standard", "--num_machines", "2"]
    with ExitStack() as stack:
        launchers = ([*nodes, "--num_processes", "2", "--machine_rank", rank] for rank in "01")
        yield [stack.enter_context(launched(folder, each, settings, port=port)) for each in launchers]


def train_on_two_nodes(folder, settings):
    with two_nodes(folder, settings) as jobs:
        outputs = []
        for job in jobs:  # node 1 would wait for a node 0 that has failed, and hide its error
            outputs.append(job.communicate(timeout=2 * TIMEOUT)[0])
            assert job.returncode == 0, outputs[-1]
    return Result(0, outputs[0], folder / "run")


def test_two_launchers_as_two_nodes_train_as_one_process(tmp_path, resumable, unbroken):
    result = train_on_two_nodes(tmp_path, resumable)
    assert "on 2 rank(s), under DeepSpeed ZeRO-2" in result.output
    assert_close(result, unbroken)


@pytest.mark.parametrize("victim", [0, 1])
def test_a_node_that_is_killed_ends_the_other_and_the_run_resumes(tmp_path, resumable, victim):
    settings = resumable | {"train.zero_stage": 3, "teacher.placement": "sharded", "data.eval": None}
    settings |= {"train.lr_schedule": "constant"}
    with two_nodes(tmp_path, settings | {"train.steps": 100_000}) as jobs:
        deadline = time.monotonic() + TIMEOUT
        while not (tmp_path / "run/checkpoints/step-000002").exists():
            assert time.monotonic() < deadline and all(job.poll() is None for job in jobs)
            time.sleep(0.05)
        launcher = psutil.Process(jobs[victim].pid)
        for process in (*launcher.children(recursive=True), launcher):
            process.kill()
        # Well short of train.rank_timeout, and of the five minutes for which a launcher would wait at its exit.
        output = jobs[1 - victim].communicate(timeout=TIMEOUT / 2)[0]
    assert jobs[1 - victim].returncode and "lost touch with another rank" in output, output
    settings["train.steps"] = len(Result(0, output, tmp_path / "run").steps) + 2
    resumed = train_on_two_nodes(tmp_path, settings)
    assert "Resuming after step" in resumed.output
    assert_identical(resumed, train(tmp_path / "whole", settings, 2).succeeded())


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


def as_a_node_of_its_own():
    os.environ.update(LOCAL_RANK="0", LOCAL_WORLD_SIZE="1")
    join = dist.init_process_group

    def saying(*arguments, **named):
        assert os.environ.get("GLOO_SOCKET_IFNAME") == "lo"
        print("gloo takes lo", flush=True)
        join(*arguments, **named)

    dist.init_process_group = saying


def test_two_nodes_meet_on_nccls_interface(tmp_path, base):
    environment = {"GLOO_SOCKET_IFNAME": None, "NCCL_SOCKET_IFNAME": "=lo"}
    result = train(tmp_path, base, 2, environment, as_a_node_of_its_own).succeeded()
    assert result.output.count("gloo takes lo") == 2


def test_an_interface_that_the_node_lacks_is_refused(tmp_path, base):
    train(tmp_path, base, environment={"GLOO_SOCKET_IFNAME": "nowhere0"}).refused("GLOO_SOCKET_IFNAME names nowhere0")
