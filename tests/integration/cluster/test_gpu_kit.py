"""The kit's list and its two scripts. Building a real kit needs a package index, so docs/gpu.md has that rehearsal."""

import shutil
import subprocess

import pytest

from tests.support.checks.cluster.gpu_kit import HOST, KIT, with_dependencies
from tests.support.files import REPOSITORY, pins


def test_the_kit_is_pinned_and_has_all_that_its_packages_need():
    pinned = pins("requirements-docker.txt") | pins("requirements.txt")
    assert [name for name, requirement in KIT.items() if name not in pinned and not requirement.specifier] == []
    # tokenizers needs the hub's client, but a host's is older than the kit's, and so are its dependencies.
    from_host = HOST | with_dependencies(HOST - {"tokenizers"})
    assert with_dependencies(KIT) - from_host - set(KIT) == {"hf-xet"}  # only downloads use it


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
    assert "--gpu-tests-on-cpu" in result.stdout and "--miniatures --steps 1" in result.stdout
    assert result.returncode == 1 and "It did not exercise" in result.stdout and "FAILED" in result.stdout
