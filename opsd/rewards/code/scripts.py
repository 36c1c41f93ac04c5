"""Analysis of a test script: which names it takes from the program, and whether it really checks anything.

Tests that the script only defines, for pytest or HumanEval's runner to call, get explicit calls.
"""

import ast
import builtins
import importlib.util
import re
import sys
from collections.abc import Iterable, Iterator
from itertools import chain

from opsd.errors import UserError
from opsd.rewards.code.imports import STARRED_MODULES
from opsd.rewards.code.suites import ScriptTest
from opsd.rewards.code.syntax import NOT_PYTHON, compiles, global_names, parse, with_plain_line_ends

_PROGRAM_MODULE = "solution"
_BUILT_IN = {*vars(builtins), "__file__"}
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
# The name of a function that can fail a test, such as `assertEqual`, `assert_allclose` or `raises`.
_FAILING_CALL = re.compile(r"assert[_A-Z]\w*|fail|raises|exit")
# A line such as `unittest.main()`, which is replaced by `pass`. It would exit before the calls that are appended after
# it, and under `exit=False` it would let a failure pass.
_RUNNER_CALL = re.compile(r"(?:^|(?<=:))([ \t]*)(?:unittest|pytest)\.main\(.*\)[ \t]*$", re.MULTILINE)
_RUN_TEST_CASE = "__import__('unittest').defaultTestLoader.loadTestsFromTestCase({}).debug()"


def read_script(source: str, entry_point: str, context: str) -> ScriptTest:
    """Prepare a script of assertions as a test, or raise a `UserError` if it cannot run or would pass any program.

    Args:
        source: The script.
        entry_point: The expression with which HumanEval's `check` is called, or an empty string.
        context: Code that runs before the script.
    """
    source = _RUNNER_CALL.sub(r"\1pass", with_plain_line_ends(source))
    try:
        source = _without_import_of_program(source)
        source = "\n".join([source, *_calls_left_to_runner(parse(source), entry_point)])
        tree = parse(source)
        context_tree = parse(context)
        _, undefined_names = global_names(source)
        context_names, _ = global_names(context)
        _, entry_names = global_names(entry_point)
    except NOT_PYTHON as error:
        raise UserError(f"it is neither JSON nor Python ({error})") from None
    _require_imports([*context_tree.body, *tree.body])

    reachable_nodes = list(_reachable_nodes(tree))
    assertions = {node for node in reachable_nodes if _can_fail(node)} - _silenced_nodes(reachable_nodes)
    if not assertions:
        raise UserError("it runs no assertion that can fail, so any program would pass")

    # The program must define the entry point, and each name that the script uses and nothing else provides.
    needed_names = undefined_names & {node.id for node in reachable_nodes if isinstance(node, ast.Name)}
    modules = _unimported_modules(reachable_nodes, needed_names - entry_names - context_names)
    provided_names = {*context_names, *modules, *_starred_names(tree, context_tree), *_BUILT_IN}
    program_names = (needed_names & entry_names) | (needed_names - provided_names)
    if not program_names:
        program_names = _innermost_calls(assertions) & needed_names & _BUILT_IN
    if not program_names:
        raise UserError("it uses nothing that a program defines, so any program would pass")

    imports = [f"import {module} as {name}" for name, module in modules.items()]
    source = "\n".join([*imports, source])
    if not compiles(source):
        raise UserError("Python cannot compile it")
    class_names = [node.name for node in (*_plain_classes(context_tree), *_plain_classes(tree))]
    return ScriptTest(
        source=source,
        program_names=tuple(sorted(program_names)),
        shared_code=tuple(_shared_code(tree)),
        shared_classes=tuple(name for name in class_names if name not in program_names),
    )


def _require_imports(statements: Iterable[ast.stmt]) -> None:
    """Raise a `UserError` if a statement imports a package that is not installed, since every reply would fail."""
    for statement in statements:
        if isinstance(statement, ast.Import):
            modules = [alias.name for alias in statement.names]
        elif isinstance(statement, ast.ImportFrom):
            modules = [statement.module or ""]
        else:
            continue
        for module in modules:
            package = module.partition(".")[0]
            is_installed = package in sys.modules or (package and importlib.util.find_spec(package))
            if not is_installed:
                raise UserError(f"it imports `{package or '.'}`, which is not installed")


def _without_import_of_program(source: str) -> str:
    """Remove `from solution import …` from a test script, which is given the program's names directly.

    An alias, as in `import f as g`, becomes the assignment `g = f`.
    """
    if _PROGRAM_MODULE not in source:
        return source
    lines = source.split("\n")
    for node in reversed(parse(source).body):
        if isinstance(node, ast.ImportFrom) and node.module == _PROGRAM_MODULE:
            renamings = [f"{alias.asname} = {alias.name}" for alias in node.names if alias.asname]
            lines[node.lineno - 1 : node.end_lineno] = renamings
    return "\n".join(lines)


def _calls_left_to_runner(tree: ast.Module, entry_point: str) -> Iterator[str]:
    """Yield the source of a call for each test that a script defines but leaves to a runner to call.

    These are HumanEval's `check`, pytest's functions and unittest's classes. A test that cannot be called without
    pytest, or without an `entry_point`, raises a `UserError`.
    """
    mentioned_names = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
    for node in tree.body:
        if isinstance(node, ast.ClassDef) and any("TestCase" in ast.unparse(base) for base in node.bases):
            yield _RUN_TEST_CASE.format(node.name)
        elif not isinstance(node, _DEFINITIONS) or node.name in mentioned_names:
            continue
        elif node.name == "check" and isinstance(node, ast.FunctionDef):
            if node.args.args and not entry_point:
                raise UserError("it defines `check` and does not call it, and the row has no `entry_point`")
            argument = entry_point if node.args.args else ""
            yield f"check({argument})"
        elif node.name.lower().startswith("test"):
            if not isinstance(node, ast.FunctionDef) or node.args.args:
                raise UserError(f"`{node.name}` needs pytest to run it; a test must be a function without arguments")
            yield f"{node.name}()"


def _reachable_nodes(tree: ast.Module) -> Iterator[ast.AST]:
    """Yield the nodes of a script that can run: its top level, and each definition that reachable code names."""
    unvisited_definitions = {node.name: node for node in tree.body if isinstance(node, _DEFINITIONS)}
    stack: list[ast.AST] = [node for node in tree.body if not isinstance(node, _DEFINITIONS)]
    while stack:
        node = stack.pop()
        yield node
        if isinstance(node, ast.Name) and node.id in unvisited_definitions:
            stack.append(unvisited_definitions.pop(node.id))
        stack += ast.iter_child_nodes(node)


def _can_fail(node: ast.AST) -> bool:
    """Return whether a node can fail a test: a `raise`, an `assert` that is not always true, or an asserting call."""
    if isinstance(node, ast.Call):
        name = getattr(node.func, "attr", None) or getattr(node.func, "id", "")
        return bool(_FAILING_CALL.fullmatch(name))
    if isinstance(node, ast.Assert):
        return not (isinstance(node.test, ast.Constant) and node.test.value)
    return isinstance(node, ast.Raise)


def _silenced_nodes(nodes: Iterable[ast.AST]) -> set[ast.AST]:
    """Return the nodes inside any `try` block whose `except` would catch a failed assertion."""
    silenced: set[ast.AST] = set()
    for node in nodes:
        if isinstance(node, ast.Try) and any(map(_catches_assertions, node.handlers)):
            for statement in node.body:
                silenced.update(ast.walk(statement))
    return silenced


def _catches_assertions(handler: ast.ExceptHandler) -> bool:
    """Return whether an `except` clause catches `AssertionError`, by name, through a base class or by being bare."""
    if handler.type is None:
        return True
    return bool(re.search(r"\b(AssertionError|(Base)?Exception)\b", ast.unparse(handler.type)))


def _unimported_modules(nodes: Iterable[ast.AST], undefined: set[str]) -> dict[str, str]:
    """Map the names that a script uses as modules without importing them, such as `sys` or `np`, to those modules.

    MBPP's scripts expect the program to have imported them. The script gets the real ones instead, since a program's
    own `math` could claim that any two numbers are close.
    """
    names_before_a_dot = {getattr(node.value, "id", "") for node in nodes if isinstance(node, ast.Attribute)}
    modules = {name: name for name in (*sys.stdlib_module_names, "numpy")} | {"np": "numpy"}
    return {name: modules[name] for name in sorted(names_before_a_dot & undefined) if name in modules}


def _starred_names(*trees: ast.Module) -> set[str]:
    """Return the names that `from module import *` brings into these scripts, for the `STARRED_MODULES` only.

    Finding them means importing the module outside the sandbox, so a data file must not get to choose any other.
    """
    names: set[str] = set()
    for node in chain.from_iterable(tree.body for tree in trees):
        if isinstance(node, ast.ImportFrom) and node.names[0].name == "*" and node.module in STARRED_MODULES:
            module = importlib.import_module(node.module)
            names.update(getattr(module, "__all__", dir(module)))
    return names


def _innermost_calls(assertions: Iterable[ast.AST]) -> set[str]:
    """Return the names of the functions that these assertions call with arguments that contain no other call.

    If a script names only built-ins, the program is meant to redefine one of these, as one MBPP problem does with
    `sum`.
    """
    names = set()
    for node in chain.from_iterable(map(ast.walk, assertions)):
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Name):
            calls = [descendant for descendant in ast.walk(node) if isinstance(descendant, ast.Call)]
            if len(calls) == 1:
                names.add(node.func.id)
    return names


def _plain_classes(tree: ast.Module) -> Iterator[ast.ClassDef]:
    """Yield a script's top-level data classes, such as a list's node: those with no base class and no `assert`."""
    for node in tree.body:
        if not isinstance(node, ast.ClassDef) or any(ast.unparse(base) != "object" for base in node.bases):
            continue
        if not any(isinstance(descendant, ast.Assert) for descendant in ast.walk(node)):
            yield node


def _shared_code(tree: ast.Module) -> Iterator[tuple[str, str]]:
    """Yield (name, source) for each import and data class of a script.

    Data sets run the program and the script as one file, so a program may rely on these.
    """
    for node in tree.body:
        if isinstance(node, ast.Import) or (isinstance(node, ast.ImportFrom) and node.module != "__future__"):
            for alias in node.names:
                bound_name = alias.asname or alias.name.partition(".")[0]
                yield bound_name, ast.unparse(node)
    for definition in _plain_classes(tree):
        yield definition.name, ast.unparse(definition)
