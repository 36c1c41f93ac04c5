"""Options and hooks. The fixtures that the tiers share are in support/fixtures.py."""

import gc
import os
import tempfile
from contextlib import suppress
from pathlib import Path

import pytest

pytest.register_assert_rewrite("tests.support")

os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", GLOO_SOCKET_IFNAME="lo")
os.environ["WANDB_DATA_DIR"] = str(Path(tempfile.gettempdir(), "opsd-tests-wandb"))  # tables are staged there
os.environ["HF_UPDATE_DOWNLOAD_COUNTS"] = "0"

# Tests run side by side, so a thread that spins while it waits takes a core from another test. A launcher's only rank
# takes every core whatever OMP_NUM_THREADS says, which is why the policy is set too.
os.environ.update(OMP_NUM_THREADS="1", OMP_WAIT_POLICY="PASSIVE")


def pytest_addoption(parser):
    parser.addoption("--kill-moments", type=int, default=20, help="how often tests/nightly kills each layout's run")
    parser.addoption("--gpu-tests-on-cpu", action="store_true", help="rehearse the gpu-marked tests without a GPU")


def pytest_configure(config):
    """Prepare a process that runs tests. xdist's controller runs none, and its imports would delay the workers."""
    if hasattr(config, "workerinput") or not config.getoption("numprocesses", None):
        _schedule_as_batch_job()
        gc.disable()  # until the tests are collected
        config.pluginmanager.import_plugin("tests.support.fixtures")


def _schedule_as_batch_job():
    """Stop a thread that wakes from displacing the one that runs, in this process and in all that it starts.

    With more ranks than cores, gloo's network thread displaces the thread that holds its lock, and then spins on it.
    """
    if hasattr(os, "SCHED_BATCH"):
        with suppress(OSError):  # a sandbox may not offer the policy
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def pytest_collection_modifyitems(items):
    """Run the unit tests last. Their files are short, so the workers end at nearly the same time."""
    unit_tests = Path(__file__).parent / "unit"
    items.sort(key=lambda item: item.path.is_relative_to(unit_tests))


def pytest_collection_finish():
    """Keep the garbage collector away from all that was imported, which lives as long as the process."""
    gc.freeze()
    gc.enable()


def pytest_ignore_collect(collection_path, config):
    """`-m gpu` imports only the files that have such tests. The others need packages that a GPU host lacks."""
    if config.getoption("markexpr") == "gpu" and collection_path.match("test_*.py"):
        return "mark.gpu" not in collection_path.read_text() or None


def pytest_generate_tests(metafunc):
    if "kill_moment" in metafunc.fixturenames and not metafunc.definition.get_closest_marker("parametrize"):
        metafunc.parametrize("kill_moment", range(metafunc.config.getoption("kill_moments")))


def pytest_runtest_setup(item):
    if (marker := item.get_closest_marker("gpu")) and not item.config.getoption("gpu_tests_on_cpu"):
        import torch

        needed = marker.kwargs.get("count", 1)
        if torch.cuda.device_count() < needed:
            pytest.skip(f"needs {needed} GPU(s)")
