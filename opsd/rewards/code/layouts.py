"""Reading a row's tests into a `Suite`, from whichever columns and shape its data set uses."""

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
_MAX_SECONDS = 3600


@dataclass(frozen=True)
class _TestSettings:
    """How to run some tests, as far as the row and the mappings around them have specified it.

    Attributes:
        judge: The rules by which they are judged.
        function: The name of the tested function, if one is given.
        prefix: The prompt's code, ending in a signature that a reply may continue.
        context: Code that runs before the program.
        testtype: The data set's name for the kind of test, which should be a key of `_KINDS`.
    """

    judge: Judge
    function: str = ""
    prefix: str = ""
    context: str = ""
    testtype: str = ""


def read_tests(fields: Mapping[str, Any]) -> Suite:
    """Read a row's tests from its columns, which also determine whose judging rules apply.

    Raises:
        MissingAnswer: If the row has no column of tests.
        UserError: If the tests are malformed, or could not distinguish a right program from a wrong one.
    """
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
    """Read the tests in one column of a row, under the rules of `judge`."""
    with _blame_column(column):
        return _read_any(row[column], _row_settings(row, judge))


def _read_humaneval(row: Mapping[str, Any]) -> Suite:
    """Read the tests of a row in HumanEval's layout, which has a `test` script and an `entry_point`."""
    suite = _read_column(row, "test", suites.GENERAL)
    # HumanEval's judge imports nothing, since the prompt does. That holds only where the prompt is still that code.
    return replace(suite, judge=suites.HUMANEVAL) if suite.prefix else suite


def _read_livecodebench(row: Mapping[str, Any]) -> Suite:
    """Read the public and the private tests of a row in LiveCodeBench's layout, as one suite."""
    tests = []
    for column in ("public_test_cases", "private_test_cases"):
        with _blame_column(column):
            tests += _as_list(unpacked(row.get(column, [])))
    with _blame_column("public_test_cases` and `private_test_cases"):
        return _read_any(tests, _row_settings(row, suites.LIVECODEBENCH))


def _read_mbpp(row: Mapping[str, Any]) -> Suite:
    """Read the setup code and the assertions of a row in MBPP's layout, as one script."""
    # MBPP+ keeps MBPP's three assertions, and has its own tests in `test`.
    test_columns = ("test",) if "test" in row else ("test_list", "challenge_test_list")
    snippets = []
    for column in ("test_imports", "test_setup_code", *test_columns):
        with _blame_column(column):
            snippets += _as_list(decoded(row.get(column, [])))
    with _blame_column(test_columns[0]):
        return _read_any(snippets, _row_settings(row, suites.MBPP))


def _row_settings(row: Mapping[str, Any], judge: Judge) -> _TestSettings:
    """Return the test settings that a row's other columns give: the function's name, and the prompt's code."""
    settings = _TestSettings(judge, function=_function_name(row))
    prefix = row.get("code_prefix")
    if not isinstance(prefix, str):
        return settings
    prefix = with_plain_line_ends(prefix)
    context = _runnable_prefix(prefix)
    return replace(settings, prefix=prefix, context=context) if context else settings


def _runnable_prefix(prefix: str) -> str:
    """Return a prompt's code in runnable form, adding `pass` if its last signature has no body.

    Return an empty string if the prompt is not Python that defines a function or a class.
    """
    for source in (prefix, f"{prefix.rstrip()} pass"):
        if compiles(source) and any(isinstance(node, ast.FunctionDef | ast.ClassDef) for node in parse(source).body):
            return source
    return ""


def _function_name(mapping: Mapping[str, Any]) -> str:
    """Return the name of the tested function that a row or a test gives, or an empty string if it gives none."""
    name = mapping.get("fn_name") or mapping.get("func_name") or mapping.get("entry_point") or ""
    metadata = mapping.get("metadata")
    if not name and "func_name" in str(metadata):
        metadata = decoded(metadata)
        return _function_name(metadata) if isinstance(metadata, dict) else ""
    if not isinstance(name, str):
        raise UserError(f"a function's name should be a text, not {name!r:.60}")
    return name.strip()


def _read_any(cell: Any, settings: _TestSettings) -> Suite:
    """Read a cell of tests in any supported shape: a mapping, Python assertions, or a list of input/output items."""
    tests = decoded(cell)
    if isinstance(tests, dict):
        return _read_mapping(tests, settings)
    items = _as_list(tests)
    if not items:
        raise UserError("it holds no test")
    if all(isinstance(item, str) for item in items):
        return _read_scripts(["\n".join(items)], settings)
    if all(isinstance(item, dict) and {"input", "output"} <= item.keys() for item in items):
        return _read_items(items, settings)
    raise UserError("it should hold `inputs` and `outputs`, a list of `input` and `output`, or Python's assertions")


def _read_mapping(tests: dict[str, Any], settings: _TestSettings) -> Suite:
    """Read tests from a mapping that has lists of `inputs` and `outputs`, or that wraps the tests under a key."""
    settings = _with_settings(settings, tests)
    for wrapper in ("ground_truth", "input_output", "test_cases"):
        if not _is_empty(tests.get(wrapper)):
            return _read_any(tests[wrapper], settings)
    # `datasets` turns a list of mappings into a mapping of lists.
    inputs = tests.get("inputs", tests.get("input"))
    outputs = tests.get("outputs", tests.get("output"))
    if not isinstance(inputs, list) or not isinstance(outputs, list):
        raise UserError(f"it should hold `inputs` and `outputs` as lists; its keys are {list(tests)!s:.200}")
    if len(inputs) != len(outputs):
        raise UserError(f"it has {len(inputs)} inputs and {len(outputs)} outputs")
    return _read_pairs(list(zip(inputs, outputs, strict=True)), settings)


def _read_items(items: list[dict[str, Any]], settings: _TestSettings) -> Suite:
    """Read a list of tests that each have an `input`, an `output` and their own settings, which must all agree."""
    distinct_settings = {_with_settings(settings, item) for item in items}
    if len(distinct_settings) > 1:
        raise UserError("its tests differ in their `testtype`, function or time limit")
    pairs = [(item["input"], item["output"]) for item in items]
    return _read_pairs(pairs, distinct_settings.pop())


def _with_settings(settings: _TestSettings, tests: Mapping[str, Any]) -> _TestSettings:
    """Return `settings` updated with what a mapping of tests, or one test, specifies about how to run it."""
    language = tests.get("language")
    if language and not str(language).lower().startswith("py"):
        raise UserError(f"its language is {language!r:.40}, and only Python is run")
    judge = settings.judge
    if tests.get("testtype") and judge in (suites.GENERAL, suites.VERL):
        judge = suites.SDPO  # in a general or verl column, `testtype` marks SDPO's tests
    if tests.get("time_limit") is not None:
        judge = replace(judge, seconds=_parse_time_limit(tests["time_limit"]))
    return replace(
        settings,
        judge=judge,
        function=_function_name(tests) or settings.function,
        context=with_plain_line_ends(str(tests.get("context") or settings.context)),
        testtype=str(tests.get("testtype") or tests.get("type") or settings.testtype),
    )


def _parse_time_limit(limit: Any) -> int:
    """Round a test's `time_limit` up to whole seconds, or raise a `UserError` if it is not a number in range."""
    try:
        if 0 < float(limit) <= _MAX_SECONDS:
            return math.ceil(float(limit))
    except (TypeError, ValueError, OverflowError):
        pass
    raise UserError(f"`time_limit` should be a number of seconds above 0 and up to {_MAX_SECONDS}, not {limit!r:.40}")


def _read_pairs(pairs: list[Pair], settings: _TestSettings) -> Suite:
    """Build a suite from (input, output) pairs, as tests of standard input, function calls or scripts.

    `testtype` decides the kind. Without it, they are calls if a function is named, and otherwise standard input.
    """
    if not pairs:
        raise UserError("it holds no test")
    if settings.testtype and settings.testtype not in _KINDS:
        raise UserError(f"its `testtype` is {settings.testtype!r:.40}, and should be one of {', '.join(_KINDS)}")
    if not compiles(settings.context):
        raise UserError("its `context` is not Python")

    default_kind = "call" if settings.function else "stdin"
    kind = _KINDS.get(settings.testtype, default_kind)
    if kind == "script":
        return _read_scripts([script for script, _ in pairs], settings)
    suite = Suite(settings.judge, context=settings.context)
    if kind == "stdin":
        return replace(suite, stdin_tests=read_stdin_tests(pairs))
    if not settings.function.isidentifier():
        raise UserError(f"its tests call a function, so `fn_name` should be its name, not {settings.function!r:.60}")
    calls = read_call_tests(pairs, settings.judge.reads_as_apps)
    return replace(suite, call_tests=calls, function=settings.function, prefix=settings.prefix)


def _read_scripts(sources: list[Any], settings: _TestSettings) -> Suite:
    """Build a suite from the sources of test scripts, each of which raises if the program is wrong."""
    if not all(isinstance(source, str) for source in sources):
        raise UserError("where `testtype` is code, each input should be the text of a script")
    scripts = tuple(read_script(source, settings.function, settings.context) for source in sources)
    return Suite(settings.judge, script_tests=scripts, context=settings.context, prefix=settings.prefix)


def _is_empty(value: Any) -> bool:
    """Return whether a cell is None, an empty list or a blank string."""
    return value is None or value == [] or (isinstance(value, str) and (not value or value.isspace()))


def _as_list(value: Any) -> list[Any]:
    """Return a list or a tuple as a list, and wrap any other value in one."""
    return list(value) if isinstance(value, list | tuple) else [value]


@contextmanager
def _blame_column(column: str) -> Iterator[None]:
    """Name `column` in any `UserError` that the block raises, and report too deep a nesting as such an error."""
    try:
        with blame(f"the tests in `{column}` cannot be used"):
            yield
    except RecursionError:
        raise UserError(f"the tests in `{column}` are nested too deeply") from None
