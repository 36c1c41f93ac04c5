"""Reading tests that are pairs of an input and an output, for a program's streams or for a function."""

import pickle
import re
from collections.abc import Sequence
from decimal import Decimal
from typing import Any

from opsd.errors import UserError
from opsd.rewards.code.cells import json_values
from opsd.rewards.code.suites import CallTest, StdinTest

Pair = tuple[Any, Any]


def read_stdin_tests(pairs: Sequence[Pair]) -> tuple[StdinTest, ...]:
    """Convert (input, output) pairs to tests of standard input and output, with the shortest input first.

    The order matters because feedback quotes the first test that fails.
    """
    tests = [StdinTest(_stream_text(test_input), _stream_text(expected)) for test_input, expected in pairs]
    if not any(test.stdout.strip() for test in tests):
        raise UserError("every output is empty, so a program that does nothing would pass")
    return tuple(sorted(tests, key=lambda test: len(test.stdin)))


def read_call_tests(pairs: Sequence[Pair], reads_as_apps: bool) -> tuple[CallTest, ...]:
    """Convert (input, output) pairs to tests of a function, with the smallest test first.

    Under APPS's conventions, a result may be wrapped in a list, and string keys of the first argument may stand for
    integers. They apply with `reads_as_apps`, and whenever every input is a list of arguments.
    """
    reads_as_apps = reads_as_apps or all(isinstance(test_input, list) for test_input, _ in pairs)
    results = [_expected_result(test_input, expected) for test_input, expected in pairs]
    # APPS wraps the results of some problems in a list, and does not say of which.
    may_be_wrapped = reads_as_apps and all(isinstance(result, list) and len(result) == 1 for result in results)
    if all(result is None or (may_be_wrapped and result == [None]) for result in results):
        raise UserError("every output is null, so a function that does nothing would pass")

    tests = []
    for (test_input, _), result in zip(pairs, results, strict=True):
        arguments = _positional_arguments(test_input)
        if reads_as_apps and arguments:
            arguments = [_with_integer_keys(arguments[0]), *arguments[1:]]
        keywords = test_input if isinstance(test_input, dict) else {}
        accepted = [result[0], result] if may_be_wrapped else [result]
        size = len(pickle.dumps((test_input, result)))
        tests.append(CallTest(arguments, keywords, accepted, size))
    return tuple(sorted(tests, key=lambda test: test.size))


def _stream_text(value: Any) -> str:
    """Return a test's input or output as text. APPS may give it as a list of lines."""
    lines = value if isinstance(value, list) else [value]
    if not all(isinstance(line, str | int | float) for line in lines):
        raise UserError(f"without `fn_name`, an input or an output is a text or a list of lines, not {value!r:.60}")
    # Through `Decimal`, an integer is written out however many digits it has.
    return "\n".join(str(Decimal(line) if type(line) is int else line) for line in lines)


def _positional_arguments(test_input: Any) -> list[Any]:
    """Return the positional arguments of a call test, whose input is a list or a line of JSON for each."""
    if isinstance(test_input, str):
        return json_values(test_input)
    if isinstance(test_input, list | tuple):
        return list(test_input)
    if isinstance(test_input, dict):  # these are keyword arguments
        return []
    raise UserError(f"a function's input is a list of arguments, or a line of JSON for each, not {test_input!r:.60}")


def _expected_result(test_input: Any, expected: Any) -> Any:
    """Return the expected result of a call test. A string is parsed as JSON, unless the test's input is a list."""
    if isinstance(test_input, list | tuple) or not isinstance(expected, str):
        return expected
    values = json_values(expected)
    if len(values) != 1:
        raise UserError(f"a function's output is one JSON value, not {expected!r:.60}")
    return values[0]


def _with_integer_keys(value: Any) -> Any:
    """Convert a mapping's keys back to integers if they all look like integers, since JSON makes them strings."""
    if isinstance(value, dict) and all(re.fullmatch(r"-?[0-9]{1,100}", str(key)) for key in value):
        return {int(key): item for key, item in value.items()}
    return value
