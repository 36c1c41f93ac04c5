"""Two real launchers as two nodes, on loopback."""

import os
import time
from contextlib import ExitStack, contextmanager

import psutil
import torch.distributed as dist

from tests.support.checks.cluster.launched_runs import ACCELERATE
from tests.support.ranks import TIMEOUT, Result, free_port, launched, train
from tests.support.runs import assert_identical


@contextmanager
def two_nodes(folder, settings):
    """Start a launcher for each node, and give their processes."""
    port = free_port()
    settings = settings | {"train.cpu_threads": 1}
    launcher = [*ACCELERATE, "--use_deepspeed", "--deepspeed_multinode_launcher", "standard"]
    launcher += ["--num_machines", "2", "--num_processes", "2"]
    with ExitStack() as stack:
        yield [
            stack.enter_context(launched(folder, [*launcher, "--machine_rank", node], settings, port=port))
            for node in ("0", "1")
        ]


def train_on_two_nodes(folder, settings):
    with two_nodes(folder, settings) as jobs:
        outputs = []
        for job in jobs:  # node 1 would wait for a node 0 that has failed, and hide its error
            outputs.append(job.communicate(timeout=2 * TIMEOUT)[0])
            assert job.returncode == 0, outputs[-1]
    return Result(0, outputs[0], folder / "run")


def kill_a_node(folder, settings, victim, after_step):
    """Kill a node of an endless run once it has saved `after_step`. Return the number of steps that were logged."""
    with two_nodes(folder, settings | {"train.steps": 100_000}) as jobs:
        deadline = time.monotonic() + TIMEOUT
        while not (folder / f"run/checkpoints/step-{after_step:06d}").exists():
            assert time.monotonic() < deadline
            assert all(job.poll() is None for job in jobs)
            time.sleep(0.05)
        launcher = psutil.Process(jobs[victim].pid)
        for process in (*launcher.children(recursive=True), launcher):
            process.kill()
        survivor = jobs[1 - victim]
        # Well short of train.rank_timeout, and of the five minutes for which a launcher would wait at its exit.
        output, _ = survivor.communicate(timeout=TIMEOUT / 2)
    assert survivor.returncode != 0, output
    assert "lost touch with another rank" in output, output
    return len(Result(survivor.returncode, output, folder / "run").steps)


def test_either_node_that_is_killed_ends_the_other_and_the_run_resumes(tmp_path, resumable):
    settings = resumable | {
        "train.zero_stage": 3,
        "teacher.placement": "sharded",
        "data.eval": None,
        "train.lr_schedule": "constant",
        "train.save_every": 2,
    }
    logged_steps = kill_a_node(tmp_path, settings, victim=0, after_step=2)
    next_saved_step = logged_steps - logged_steps % 2 + 2
    logged_steps = kill_a_node(tmp_path, settings, victim=1, after_step=next_saved_step)

    settings["train.steps"] = logged_steps + 2
    resumed = train_on_two_nodes(tmp_path, settings)
    assert "on 2 rank(s), under DeepSpeed ZeRO-3" in resumed.output
    assert "Resuming after step" in resumed.output
    assert_identical(resumed, train(tmp_path / "whole", settings, 2).succeeded())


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
