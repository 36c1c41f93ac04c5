"""Finds a row's tests, under the columns and in the shape that its data set uses, and reads them into a `Suite`."""

import ast
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from opsd.data import plain_name
from opsd.errors import UserError, blame
from opsd.rewards.code import suites
from opsd.rewards.code.cells import decoded, unpacked
from opsd.rewards.code.pairs import Pair, read_call_tests, read_stdin_tests
from opsd.rewards.code.scripts import read_script
from opsd.rewards.code.suites import Judge, Suite
from opsd.rewards.code.syntax import compiles, parse, with_plain_line_ends
from opsd.rewards.missing_answer import MissingAnswer

# What LiveCodeBench, SDPO and Prime Intellect call each kind of test.
_KINDS = {
    "stdin": "stdin",
    "stdin_stdout": "stdin",
    "functional": "call",
    "function_call": "call",
    "code": "script",
}
_MOST_SECONDS = 3600


@dataclass(frozen=True)
class _Facts:
    """What is known about some tests from around them."""

    judge: Judge
    function: str = ""
    prefix: str = ""
    context: str = ""
    testtype: str = ""


def read_tests(fields: Mapping[str, Any]) -> Suite:
    """Return a row's tests, or raise a `UserError` that says why no program can be graded by them."""
    row = {plain_name(key): value for key, value in fields.items() if not _is_empty(value)}
    if "tests" in row:
        return _read_column(row, "tests", suites.GENERAL)
    if "public_test_cases" in row or "private_test_cases" in row:
        return _read_livecodebench(row)
    if "plus_input" in row:
        raise UserError(
            "`plus_input` holds tests without their results. Use the copy of EvalPlus that has them in `test`: "
            "evalplus/humanevalplus or evalplus/mbppplus"
        )
    if "test_list" in row:
        return _read_mbpp(row)
    if "test" in row and "entry_point" in row:
        return _read_humaneval(row)
    if "input_output" in row:
        return _read_column(row, "input_output", suites.APPS)
    for column in ("test_cases", "verification_info", "test"):
        if column in row:
            return _read_column(row, column, suites.GENERAL)
    for column in ("reward_model", "ground_truth"):
        if column in row:
            return _read_column(row, column, suites.VERL)
    raise MissingAnswer("the row needs `tests`, or those of a public set such as `input_output`, to be scored by code")


def _read_column(row: Mapping[str, Any], column: str, judge: Judge) -> Suite:
    with _reading(column):
        return _read_any(row[column], _facts_of(row, judge))


def _read_humaneval(row: Mapping[str, Any]) -> Suite:
    suite = _read_column(row, "test", suites.GENERAL)
    # HumanEval's judge imports nothing, since the prompt does. That holds only where the prompt is still that code.
    return replace(suite, judge=suites.HUMANEVAL) if suite.prefix else suite


def _read_livecodebench(row: Mapping[str, Any]) -> Suite:
    tests = []
    for column in ("public_test_cases", "private_test_cases"):
        with _reading(column):
            tests += _listed(unpacked(row.get(column, [])))
    with _reading("public_test_cases` and `private_test_cases"):
        return _read_any(tests, _facts_of(row, suites.LIVECODEBENCH))


def _read_mbpp(row: Mapping[str, Any]) -> Suite:
    # MBPP+ keeps MBPP's three assertions, and has its own tests in `test`.
    checks = ("test",) if "test" in row else ("test_list", "challenge_test_list")
    parts = []
    for column in ("test_imports", "test_setup_code", *checks):
        with _reading(column):
            parts += _listed(decoded(row.get(column, [])))
    with _reading(checks[0]):
        return _read_any(parts, _facts_of(row, suites.MBPP))


def _facts_of(row: Mapping[str, Any], judge: Judge) -> _Facts:
    prefix = row.get("code_prefix")
    facts = _Facts(judge, function=_function_in(row))
    if isinstance(prefix, str):
        prefix = with_plain_line_ends(prefix)
        if context := _completed(prefix):
            return replace(facts, prefix=prefix, context=context)
    return facts


def _completed(prefix: str) -> str:
    """Return the code that a prompt gives, with a body for its last signature. Return nothing if it is not code."""
    for source in (prefix, f"{prefix.rstrip()} pass"):
        if compiles(source) and any(isinstance(node, ast.FunctionDef | ast.ClassDef) for node in parse(source).body):
            return source
    return ""


def _function_in(mapping: Mapping[str, Any]) -> str:
    """Return the name of the tested function, if a row, its tests or one test gives it."""
    name = mapping.get("fn_name") or mapping.get("func_name") or mapping.get("entry_point") or ""
    metadata = mapping.get("metadata")
    if not name and "func_name" in str(metadata):
        metadata = decoded(metadata)
        return _function_in(metadata) if isinstance(metadata, dict) else ""
    if not isinstance(name, str):
        raise UserError(f"a function's name should be a text, not {name!r:.60}")
    return name.strip()


def _read_any(cell: Any, facts: _Facts) -> Suite:
    tests = decoded(cell)
    if isinstance(tests, dict):
        return _read_mapping(tests, facts)
    items = _listed(tests)
    if not items:
        raise UserError("it holds no test")
    if all(isinstance(item, str) for item in items):
        return _read_scripts(["\n".join(items)], facts)
    if all(isinstance(item, dict) and {"input", "output"} <= item.keys() for item in items):
        return _read_items(items, facts)
    raise UserError("it should hold `inputs` and `outputs`, a list of `input` and `output`, or Python's assertions")


def _read_mapping(tests: dict[str, Any], facts: _Facts) -> Suite:
    facts = _with_settings(facts, tests)
    for wrapper in ("ground_truth", "input_output", "test_cases"):
        if not _is_empty(tests.get(wrapper)):
            return _read_any(tests[wrapper], facts)
    # `datasets` turns a list of mappings into a mapping of lists.
    inputs = tests.get("inputs", tests.get("input"))
    outputs = tests.get("outputs", tests.get("output"))
    if not isinstance(inputs, list) or not isinstance(outputs, list):
        raise UserError(f"it should hold `inputs` and `outputs` as lists; its keys are {list(tests)!s:.200}")
    if len(inputs) != len(outputs):
        raise UserError(f"it has {len(inputs)} inputs and {len(outputs)} outputs")
    return _read_pairs(list(zip(inputs, outputs, strict=True)), facts)


def _read_items(items: list[dict[str, Any]], facts: _Facts) -> Suite:
    """Read a list of tests, each of which says for itself what kind it is."""
    settings = {_with_settings(facts, item) for item in items}
    if len(settings) > 1:
        raise UserError("its tests differ in their `testtype`, function or time limit")
    return _read_pairs([(item["input"], item["output"]) for item in items], settings.pop())


def _with_settings(facts: _Facts, tests: Mapping[str, Any]) -> _Facts:
    """Add what a mapping of tests, or one test, says about how to run them."""
    if (language := tests.get("language")) and not str(language).lower().startswith("py"):
        raise UserError(f"its language is {language!r:.40}, and only Python is run")
    judge = facts.judge
    if tests.get("testtype") and judge in (suites.GENERAL, suites.VERL):
        judge = suites.SDPO
    if tests.get("time_limit") is not None:
        judge = replace(judge, seconds=_seconds(tests["time_limit"]))
    return replace(
        facts,
        judge=judge,
        function=_function_in(tests) or facts.function,
        context=with_plain_line_ends(str(tests.get("context") or facts.context)),
        testtype=str(tests.get("testtype") or tests.get("type") or facts.testtype),
    )


def _seconds(limit: Any) -> int:
    try:
        if 0 < float(limit) <= _MOST_SECONDS:
            return math.ceil(float(limit))
    except (TypeError, ValueError, OverflowError):
        pass
    raise UserError(f"`time_limit` should be a number of seconds above 0 and up to {_MOST_SECONDS}, not {limit!r:.40}")


def _read_pairs(pairs: list[Pair], facts: _Facts) -> Suite:
    if not pairs:
        raise UserError("it holds no test")
    if facts.testtype and facts.testtype not in _KINDS:
        raise UserError(f"its `testtype` is {facts.testtype!r:.40}, and should be one of {', '.join(_KINDS)}")
    if not compiles(facts.context):
        raise UserError("its `context` is not Python")
    kind = _KINDS.get(facts.testtype) or ("call" if facts.function else "stdin")
    if kind == "script":
        return _read_scripts([script for script, _ in pairs], facts)
    suite = Suite(facts.judge, context=facts.context)
    if kind == "stdin":
        return replace(suite, stdin_tests=read_stdin_tests(pairs))
    if not facts.function.isidentifier():
        raise UserError(f"its tests call a function, so `fn_name` should be its name, not {facts.function!r:.60}")
    calls = read_call_tests(pairs, facts.judge.reads_as_apps)
    return replace(suite, call_tests=calls, function=facts.function, prefix=facts.prefix)


def _read_scripts(sources: list[Any], facts: _Facts) -> Suite:
    if not all(isinstance(source, str) for source in sources):
        raise UserError("where `testtype` is code, each input should be the text of a script")
    scripts = tuple(read_script(source, facts.function, facts.context) for source in sources)
    return Suite(facts.judge, script_tests=scripts, context=facts.context, prefix=facts.prefix)


def _is_empty(value: Any) -> bool:
    return value is None or value == [] or (isinstance(value, str) and (not value or value.isspace()))


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


@contextmanager
def _reading(column: str) -> Iterator[None]:
    try:
        with blame(f"the tests in `{column}` cannot be used"):
            yield
    except RecursionError:
        raise UserError(f"the tests in `{column}` are nested too deeply") from None
