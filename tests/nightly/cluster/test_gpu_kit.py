"""What runs on a GPU host must import without the packages that such a host lacks."""

import os
import re
import subprocess
import sys
from importlib.metadata import packages_distributions

from packaging.utils import canonicalize_name

from tests.support.checks.cluster.gpu_kit import HOST, KIT, with_dependencies
from tests.support.files import REPOSITORY

IMPORT_WITHOUT = """
import sys
sys.modules.update({name: None for name in sys.argv[1:] if name not in sys.modules})
import opsd.commands.train, opsd.distributed.ddp, opsd.distributed.zero
import scripts.benchmarks.preparing, scripts.benchmarks.profiling.report, tests.support.trl_baseline
import pytest
sys.exit(pytest.main(["-p", "timeout", "-p", "no:cacheprovider", "-m", "gpu", "--collect-only", "--quiet"]))
"""


def test_the_gpu_tests_and_the_benchmark_import_only_what_the_host_and_the_kit_have():
    there = with_dependencies(HOST | set(KIT)) | {"opsd"}
    owners = {module: set(map(canonicalize_name, names)) for module, names in packages_distributions().items()}
    absent = {module for module in owners if not owners[module] & there} - {"nvidia", "scripts", "tests"}
    assert {"av", "matplotlib", "playwright", "wandb"} <= absent
    environment = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_ADDOPTS": ""}
    command = [sys.executable, "-c", IMPORT_WITHOUT, *absent]
    result = subprocess.run(command, cwd=REPOSITORY, env=environment, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stdout + result.stderr
    marked = [path for path in REPOSITORY.glob("tests/**/test_*.py") if re.search(r"mark\.gpu\b", path.read_text())]
    assert marked and [path.name for path in marked if f"{path.name}::" not in result.stdout] == []
