"""Support for public datasets of programming problems, such as HumanEval, MBPP, APPS and LiveCodeBench.

Their rows keep the problem apart from the interface that a solution must have, and the student needs to see both.
"""

import ast
import re
from collections.abc import Iterable, Mapping
from typing import Any

from opsd.data.names import CODE_SETS, PROMPT_KEYS, plain_name

_FUNCTION_NAME = re.compile(r"""["']fn_name["']: *["'](\w+)""")
_FIRST_STRING = re.compile(r"""\s*\[\s*('(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+")""")


def columns_of_tests(columns: Iterable[str]) -> set[str]:
    """Return the snake-case names of the columns that the `code` grader reads in a row with these `columns`.

    They hold the tests and what the tests need. The set is empty if the row is from no known programming dataset.
    """
    names = {plain_name(column) for column in columns}
    test_columns: set[str] = set()
    for identifying_columns, other_columns in CODE_SETS.values():
        if identifying_columns <= names:
            test_columns |= identifying_columns | other_columns
    return test_columns


def question_column(raw_row: Mapping[str, Any]) -> str | None:
    """Return the column with the question of an MBPP or LiveCodeBench row.

    The result is `None` for any other row, and for one that has a prompt under a usual name.
    """
    names = {plain_name(key) for key, value in raw_row.items() if value is not None}
    if not names.isdisjoint(PROMPT_KEYS):
        return None
    if {"text", "test_list"} <= names:
        return "text"
    return "question_content" if "question_content" in names else None


def code_prefix(fields: Mapping[str, Any]) -> dict[str, str]:
    """Return `{"code_prefix": prompt}` for a HumanEval row, and `{}` for any other.

    HumanEval's prompt is the start of the program. The grader needs it verbatim, even after `prompt` becomes a chat.
    """
    prompt = fields.get("prompt")
    if isinstance(prompt, str) and any(plain_name(key) == "entry_point" for key in fields):
        return {"code_prefix": prompt}
    return {}


def question_with_interface(columns: Mapping[str, Any]) -> dict[str, str]:
    """Return a programming problem's question with a note appended on how the solution will be called.

    The note gives a first test, starter code, a function's name, or the use of standard input.

    Returns:
        `{column: question}` to update the row with, or `{}` if the row is no such problem or needs no note.
    """
    row = {plain_name(key): value for key, value in columns.items()}
    if "test_list" in row:
        key = "prompt"
        interface = _first_assertion(row["test_list"])
        note = f"Your Python code should pass this test:\n{interface}"
    elif "input_output" in row:
        key = "question"
        interface, note = _describe_interface(row)
    elif "public_test_cases" in row and "question_content" not in row:  # it has been mapped to `prompt`
        key = "prompt"
        interface, note = _describe_interface(row)
    else:
        return {}

    question = row.get(key)
    if not isinstance(question, str) or _looks_like_chat(question):
        return {}
    # The question's author, or `opsd convert`, may already have added the interface.
    if not interface or interface in question:
        return {}
    return {key: f"{question.rstrip()}\n\n{note}"}


def _first_assertion(tests: Any) -> str:
    """Return the first of an MBPP problem's tests, which shows the function's name, or `""` if there is none.

    The student sees only this one. If it saw all three, a program could simply repeat their answers.
    """
    if isinstance(tests, list) and tests and isinstance(tests[0], str):
        return tests[0].strip()

    # A table holds the list as text.
    first_string = _FIRST_STRING.match(tests) if isinstance(tests, str) else None
    if not first_string:
        return ""
    try:
        return str(ast.literal_eval(first_string[1])).strip()
    except (SyntaxError, ValueError):
        return ""


def _describe_interface(row: Mapping[str, Any]) -> tuple[str, str]:
    """Describe how the solution to an APPS or LiveCodeBench problem will be run.

    Returns:
        The text by which to recognise a question that already says so, and the note to append to any other.
    """
    starter_code = str(row.get("starter_code", "")).strip()
    if starter_code:
        return starter_code, f"Write your solution in Python, starting from this code:\n```python\n{starter_code}\n```"
    if name := _function_name(row.get("input_output")):
        note = f"Write your solution as a Python function named `{name}`."
    else:
        note = "Write a Python program that reads from standard input and prints to standard output."
    return note, note


def _function_name(tests: Any) -> str:
    """Return the `fn_name` in APPS's tests, which are a mapping or its text, or `""` if they call no function."""
    if isinstance(tests, dict):
        return str(tests.get("fn_name") or "")
    match = _FUNCTION_NAME.search(tests) if isinstance(tests, str) else None
    return match[1] if match else ""


def _looks_like_chat(text: str) -> bool:
    """Return whether a cell's text begins like a list of messages, to which no note can simply be appended."""
    return bool(re.match(r"\s*\[\s*\{", text))
