"""Runs `opsd train` as real ranks on loopback. They fork from a server that has already imported the libraries."""

import json
import multiprocessing
import os
import random
import re
import signal
import socket
import subprocess
import sysconfig
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from multiprocessing.connection import wait
from pathlib import Path

import pytest
import torch
import yaml

from opsd.config.keys import with_value
from tests.support.files import REPOSITORY, read_rows

TIMEOUT = 180

_forks = multiprocessing.get_context("forkserver")
_forks.set_forkserver_preload(["tests.support.preload"])


@dataclass(frozen=True)
class Result:
    status: int
    output: str
    folder: Path

    @property
    def steps(self):
        return [line for line in read_rows(self.folder / "metrics.jsonl") if "loss" in line]

    @property
    def evaluations(self):
        return [line for line in read_rows(self.folder / "metrics.jsonl") if "loss" not in line]

    @property
    def rollouts(self):
        return read_rows(self.folder / "rollouts.jsonl")

    def succeeded(self):
        assert self.status == 0, self.output
        return self

    def refused(self, *phrases):
        """The run ended with one message that holds every phrase."""
        assert self.status != 0 and "Traceback" not in self.output, self.output
        assert len(re.findall("^error: ", self.output, re.MULTILINE)) == 1, self.output
        for phrase in phrases:
            assert phrase in self.output[self.output.index("error: ") :], self.output
        return self


def write_config(folder, settings):
    """`settings` has dotted keys."""
    folder.mkdir(parents=True, exist_ok=True)
    nested = {}
    defaults = {"output_dir": str(folder / "run"), "logging.wandb": "disabled", "logging.rollouts_every": 1}
    for key, value in (defaults | settings).items():
        nested = with_value(nested, key.split("."), value)
    (folder / "settings.yaml").write_text(yaml.safe_dump(nested))
    return str(folder / "settings.yaml")


def train(folder, settings, ranks=1, environment=None, prepare=None):
    arguments = ["train", "--config", write_config(folder, settings)]
    return run_ranks(folder, arguments, ranks, _strict_partitioning(folder, settings) | (environment or {}), prepare)


def _strict_partitioning(folder, settings):
    """By default ZeRO would keep a tiny model whole and reduce it in one bucket. That would hide faults."""
    if not settings.get("train.zero_stage"):
        return {}
    options = {"stage3_param_persistence_threshold": 0, "stage3_max_reuse_distance": 0}
    options |= {"stage3_prefetch_bucket_size": 2000, "reduce_bucket_size": 3000}
    (folder / "strict.json").write_text(json.dumps({"zero_optimization": options}))
    return {"ACCELERATE_DEEPSPEED_CONFIG_FILE": str(folder / "strict.json")}


def run_ranks(folder, arguments, ranks=1, environment=None, prepare=None, timeout=TIMEOUT):
    """`prepare` is a module-level function that each rank calls first. As under torchrun, one failure ends all."""
    output = folder / "output.txt"
    output.write_text("")
    variables = dict(environment or {})
    if ranks > 1:
        listener = socket.create_server(("127.0.0.1", 0))
        port = listener.getsockname()[1]
        _store = torch.distributed.TCPStore(
            "127.0.0.1", port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
        )
        variables |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "TORCHELASTIC_USE_AGENT_STORE": True}
        variables |= {"WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks}
    processes = []
    for rank in range(ranks):
        place = {"RANK": rank, "LOCAL_RANK": rank} if ranks > 1 else {}
        processes.append(_forks.Process(target=_rank, args=(arguments, variables | place, output, prepare)))
    for process in processes:
        process.start()
    deadline = time.monotonic() + timeout
    try:
        while (alive := [p.sentinel for p in processes if p.is_alive()]) and not any(p.exitcode for p in processes):
            if not wait(alive, deadline - time.monotonic()):
                pytest.fail(f"The ranks hang. They printed:\n{output.read_text()}")
        status = next((process.exitcode for process in processes if process.exitcode), 0)
    finally:
        for process in processes:
            process.kill()
            process.join()
    return Result(status, output.read_text(), folder / "run")


def run_function(folder, function, ranks=1):
    """Each rank calls `function`, as it would run a user's script."""
    return run_ranks(folder, None, ranks, _strict_partitioning(folder, {"train.zero_stage": 2}), function)


def _rank(arguments, variables, output, prepare):
    from opsd.cli import main

    for name, value in variables.items():
        os.environ.pop(name, None)
        if value is not None:
            os.environ[name] = str(value)
    with output.open("a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    torch.set_num_threads(1)
    os.fsync = _skip_fsync
    if prepare:
        prepare()
    if arguments is not None:
        main(arguments)


def _skip_fsync(descriptor):
    """Stand in for `os.fsync`, which a checkpoint calls for each of its many files.

    Only a power cut shows the difference: what a killed process has written stays. Ranks under a launcher do flush.
    """


def free_port():
    """Below Linux's ephemeral ports, one of which another test could be given before a launcher binds it."""
    for port in random.SystemRandom().sample(range(20_000, 32_768), 100):
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return str(port)
    pytest.fail("No port is free.")


def _hear_ctrl_c():
    """A shell has a job in the background ignore it, and the job's children inherit that."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


@contextmanager
def launched(folder, launcher, settings, cpu=True, port=None, script=("train.py",), strict=True):
    """Starts train.py under a real launcher, such as `["torchrun", "--nproc_per_node", "2"]`."""
    prefix = "--master_" if launcher[0] == "torchrun" else "--main_process_"
    address = [prefix + ("addr" if launcher[0] == "torchrun" else "ip"), "127.0.0.1", f"{prefix}port"]
    command = [str(Path(sysconfig.get_path("scripts"), launcher[0])), *launcher[1:], *address, port or free_port()]
    command += [*script, "--config", write_config(folder, settings)]
    environment = os.environ | _strict_partitioning(folder, settings if strict else {})
    environment |= {"CUDA_VISIBLE_DEVICES": ""} if cpu else {}
    with subprocess.Popen(
        command,
        cwd=REPOSITORY,
        env=environment,
        text=True,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        preexec_fn=_hear_ctrl_c,
    ) as process:
        try:
            yield process
        finally:
            process.terminate()  # the launcher then ends its ranks


def launch(folder, launcher, settings, cpu=True, **options):
    with launched(folder, launcher, settings, cpu, **options) as process:
        output, _ = process.communicate(timeout=2 * TIMEOUT)
    return Result(process.returncode, output, folder / "run")
