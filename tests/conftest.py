"""Options and hooks. The fixtures that the tiers share are in support/fixtures.py."""

import os
import tempfile
from pathlib import Path

import pytest

pytest.register_assert_rewrite("tests.support")

os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", GLOO_SOCKET_IFNAME="lo")
os.environ["WANDB_DATA_DIR"] = str(Path(tempfile.gettempdir(), "opsd-tests-wandb"))  # tables are staged there
os.environ["HF_UPDATE_DOWNLOAD_COUNTS"] = "0"


def pytest_addoption(parser):
    parser.addoption("--kill-moments", type=int, default=20, help="how often tests/nightly kills each layout's run")
    parser.addoption("--gpu-tests-on-cpu", action="store_true", help="rehearse the gpu-marked tests without a GPU")


def pytest_configure(config):
    """xdist's controller runs no test, and would keep its workers waiting while it imported torch and transformers."""
    if hasattr(config, "workerinput") or not config.getoption("numprocesses", None):
        config.pluginmanager.import_plugin("tests.support.fixtures")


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
