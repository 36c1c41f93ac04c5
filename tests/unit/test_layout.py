"""The rules of CONTRIBUTING.md that `lint-imports` does not hold."""

import ast
import subprocess
import sys

import pytest
import yaml

from tests.support.files import REPOSITORY

PACKAGE = REPOSITORY / "opsd"
FOLDERS = sorted(path.parent.name for path in PACKAGE.glob("*/__init__.py"))


def imports(paths):
    """The module and the name of each `from ... import`."""
    nodes = (node for path in paths for node in ast.walk(ast.parse(path.read_text())))
    return {(node.module, alias.name) for node in nodes if isinstance(node, ast.ImportFrom) for alias in node.names}


@pytest.fixture(scope="module")
def imported_by():
    return {path: imports([path]) for path in PACKAGE.rglob("*.py")}


@pytest.mark.parametrize("folder", sorted(set(FOLDERS) - {"commands"}))
def test_a_folder_offers_just_the_names_that_others_take_from_it(imported_by, folder):
    outside = (each for path, own in imported_by.items() if PACKAGE / folder not in path.parents for each in own)
    taken = {(module, name) for module, name in outside if module.split(".")[:2] == ["opsd", folder]}
    assert taken == {(f"opsd.{folder}", name) for _, name in imported_by[PACKAGE / folder / "__init__.py"]}


def test_each_folder_says_what_belongs_in_it_and_has_a_line_in_the_manual():
    manual = (REPOSITORY / "docs/architecture.md").read_text()
    for folder in FOLDERS:
        assert ast.get_docstring(ast.parse((PACKAGE / folder / "__init__.py").read_text())), folder
        assert f"| `{folder}/` |" in manual


def test_the_folders_that_light_commands_use_import_no_torch():
    check = "import sys, opsd.config, opsd.data, opsd.reporting, opsd.rewards; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", check], timeout=60).returncode == 0


def test_unit_tests_mirror_the_package_and_start_no_ranks():
    unit = REPOSITORY / "tests/unit"
    assert {path.parent.name for path in unit.glob("*/test_*.py")} <= set(FOLDERS)
    assert "tests.support.ranks" not in {module for module, _ in imports(unit.rglob("*.py"))}


def test_pre_commit_has_each_of_cis_checks():
    (local,) = yaml.safe_load((REPOSITORY / ".pre-commit-config.yaml").read_text())["repos"]
    checks = [line for line in (REPOSITORY / ".ci/run").read_text().splitlines() if line.startswith(".venv/bin/")]
    assert all(check.startswith(hook["entry"]) for check, hook in zip(checks, local["hooks"], strict=True))
