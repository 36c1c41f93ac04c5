"""Real launchers: two of them as two nodes, and one that is signalled or killed."""

import os
import signal
import time
from contextlib import ExitStack

import psutil
import pytest
import torch.distributed as dist

from tests.support.ranks import TIMEOUT, Result, free_port, launched, train
from tests.support.runs import assert_close, checkpoint_names

ACCELERATE = ["accelerate", "launch"]


def test_two_launchers_as_two_nodes_train_as_one_process(tmp_path, resumable, unbroken):
    port, settings = free_port(), resumable | {"train.cpu_threads": 1}
    nodes = [*ACCELERATE, "--use_deepspeed", "--deepspeed_multinode_launcher", "standard", "--num_machines", "2"]
    with ExitStack() as stack:
        jobs = [
            stack.enter_context(
                launched(tmp_path, [*nodes, "--num_processes", "2", "--machine_rank", rank], settings, port=port)
            )
            for rank in "01"
        ]
        outputs = []
        for job in jobs:  # node 1 would wait for a node 0 that has failed, and hide its error
            outputs.append(job.communicate(timeout=2 * TIMEOUT)[0])
            assert job.returncode == 0, outputs[-1]
    assert "on 2 rank(s), under DeepSpeed ZeRO-2" in outputs[0]
    assert_close(Result(0, outputs[0], tmp_path / "run"), unbroken)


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
