"""The kit's list and its two scripts. Building a real kit needs a package index, so docs/gpu.md has that rehearsal."""

import os
import re
import shutil
import subprocess
import sys
from importlib.metadata import packages_distributions, requires

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.support.files import REPOSITORY, pins

LINES = re.findall(r"^\w\S*$", (REPOSITORY / "requirements-gpu-kit.txt").read_text(), re.MULTILINE)
KIT = {requirement.name: requirement for requirement in map(Requirement, LINES)}
HOST = {"torch", "torchvision", "numpy", "pandas", "pyarrow", "tokenizers", "pytest"}


def with_dependencies(names):
    found, waiting = set(), list(names)
    while waiting:
        if (name := canonicalize_name(waiting.pop())) not in found:
            found.add(name)
            needs = map(Requirement, requires(name) or [])
            waiting += [each.name for each in needs if not each.marker or each.marker.evaluate({"extra": ""})]
    return found


def test_the_kit_is_pinned_and_has_all_that_its_packages_need():
    pinned = pins("requirements-docker.txt") | pins("requirements.txt")
    assert [name for name, requirement in KIT.items() if name not in pinned and not requirement.specifier] == []
    # tokenizers needs the hub's client, but a host's is older than the kit's, and so are its dependencies.
    from_host = HOST | with_dependencies(HOST - {"tokenizers"})
    assert with_dependencies(KIT) - from_host - set(KIT) == {"hf-xet"}  # only downloads use it


IMPORT_WITHOUT = """
import sys
sys.modules.update({name: None for name in sys.argv[1:] if name not in sys.modules})
import opsd.commands.train, opsd.distributed.ddp, opsd.distributed.zero
import scripts.benchmarks.decoding, scripts.benchmarks.trainers, tests.support.trl_baseline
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
    result = subprocess.run(command, cwd=REPOSITORY, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    marked = [path for path in REPOSITORY.glob("tests/**/test_*.py") if re.search(r"mark\.gpu\b", path.read_text())]
    assert marked and [path.name for path in marked if f"{path.name}::" not in result.stdout] == []


@pytest.fixture
def script(tmp_path):
    """Runs a copy of a script in an empty checkout, with stand-ins for programs."""
    (tmp_path / "scripts").mkdir()

    def run(name, *arguments, **stand_ins):
        for program, body in stand_ins.items():
            (tmp_path / program).write_text(f"#!/bin/bash\n{body}\n")
            (tmp_path / program).chmod(0o755)
        command = [shutil.copy(REPOSITORY / "scripts" / name, tmp_path / "scripts"), *arguments]
        environment = {"PATH": f"{tmp_path}:/usr/bin:/bin"}
        return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=60)

    return run


@pytest.mark.parametrize(("size", "kept"), [(39_999_999, True), (40_000_000, False)])
def test_only_a_kit_of_under_40_mb_is_kept(tmp_path, script, size, kept):
    result = script("build_gpu_kit.sh", python3=":", tar=":", xz=f"head -c {size} /dev/zero")
    assert (result.returncode == 0) == (tmp_path / ".gpu-kit/python3.12.tar.xz").exists() == kept
    assert ("must stay under" in result.stderr) != kept


def test_a_kit_for_another_python_is_refused(tmp_path, script):
    (tmp_path / ".gpu-kit").mkdir()
    (tmp_path / ".gpu-kit/python3.12.tar.xz").touch()
    result = script("check_gpu.sh", python3="echo 3.13")
    assert result.returncode == 2 and "scripts/build_gpu_kit.sh 3.13" in result.stderr


@pytest.mark.parametrize("failing", ["pytest", "scripts.benchmark"])
def test_the_check_runs_both_halves_and_fails_with_either(script, failing):
    result = script("check_gpu.sh", "--cpu", "--steps", "1", python3=f'echo "$@"; [[ $2 != {failing} ]]')
    assert "--gpu-tests-on-cpu" in result.stdout and "miniature-long miniature-decoding --steps 1" in result.stdout
    assert result.returncode == 1 and "It did not exercise" in result.stdout and "FAILED" in result.stdout
