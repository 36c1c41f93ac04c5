"""Forked ranks whose launcher dies, or that each take themselves for a node."""

import os
import signal

from tests.support.ranks import TIMEOUT, train
from tests.support.runs import checkpoint_names
from tests.support.steps import around_each_step


def fork_a_launcher_that_dies_in_step_2():
    """Fork a stand-in for a launcher, which forks the rank. Only the rank returns.

    This process waits for both, since `train` takes its end for the end of the run.
    """
    reader, writer = os.pipe()
    if os.fork():
        os.close(writer)
        os.read(reader, 1)  # it returns once the launcher and the rank have ended, which closes their `writer`
        os._exit(0)

    launcher = os.getpid()
    if os.fork():
        os.wait()
        os._exit(0)

    def wrapper(_, take, step):
        if step == 2:
            os.kill(launcher, signal.SIGKILL)
        return take()

    signal.alarm(TIMEOUT)  # `train` cannot end a rank that it did not start
    around_each_step(wrapper)


def test_a_rank_saves_and_leaves_when_its_launcher_dies(tmp_path, base):
    settings = base | {"train.steps": 200, "train.save_every": 0, "train.cpu_threads": 1}
    under_torchrun = {"TORCHELASTIC_RUN_ID": "none"}
    result = train(tmp_path, settings, environment=under_torchrun, prepare=fork_a_launcher_that_dies_in_step_2)
    step = result.steps[-1]["step"]
    assert f"Stopped by SIGTERM after step {step}." in result.output
    assert checkpoint_names(result) == [f"step-{step:06d}"]


def test_an_interface_that_the_node_lacks_is_refused(tmp_path, base):
    train(tmp_path, base, environment={"GLOO_SOCKET_IFNAME": "nowhere0"}).refused("GLOO_SOCKET_IFNAME names nowhere0")
