"""The rules of style in CONTRIBUTING.md that a program can check, and that ruff does not."""

import ast

import pytest

from tests.support.files import REPOSITORY

PRONOUNS = {"each", "own", "ours", "theirs"}


@pytest.fixture(scope="module")
def nodes():
    """Every node of the package's syntax trees, with its file."""
    trees = {path: ast.parse(path.read_text()) for path in (REPOSITORY / "opsd").rglob("*.py")}
    return [(path.relative_to(REPOSITORY), node) for path, tree in trees.items() for node in ast.walk(tree)]


def name_defined_by(node):
    if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
        return node.id
    if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
        return node.attr
    if isinstance(node, ast.arg):
        return node.arg
    if isinstance(node, ast.FunctionDef | ast.ClassDef):
        return node.name
    return ""


def has_several_assignments(node):
    if not isinstance(node, ast.Assign):
        return False
    pairs_up = isinstance(node.targets[0], ast.Tuple) and isinstance(node.value, ast.Tuple)
    return pairs_up or len(node.targets) > 1


def test_no_name_has_a_pronoun_in_it(nodes):
    places = [f"{path}:{node.lineno}" for path, node in nodes if PRONOUNS & {*name_defined_by(node).lower().split("_")}]
    assert places == []


def test_a_statement_makes_one_assignment(nodes):
    assert [f"{path}:{node.lineno}" for path, node in nodes if has_several_assignments(node)] == []
