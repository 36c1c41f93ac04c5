"""A user's reward function, called as TRL's GRPOTrainer calls one."""

import asyncio
import importlib
import inspect
import math
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from opsd.errors import UserError
from opsd.types import Completion, Example


def import_reward(path: str, arguments: Mapping[str, Any] | None, setting: str) -> Callable[..., Any]:
    """`path` is `module:name` or `module.name`. With `arguments`, it names a function that makes the reward."""
    module, _, name = path.rpartition(":" if ":" in path else ".")
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    try:
        function = getattr(importlib.import_module(module), name)
        function = function if arguments is None else function(**arguments)
    except Exception as error:  # the user's module can raise anything
        raise UserError(f"{setting}: cannot load {path}: {type(error).__name__}: {error}") from None
    if not callable(function):
        raise UserError(f"{setting}: {path} is a {type(function).__name__}, not a function.")
    return function


def call_reward(
    function: Callable[..., Any],
    name: str,
    example: Example,
    texts: Sequence[str],
    ids: Sequence[Completion],
    step: int,
) -> list[float | None]:
    """One call for each group, so that a failure has a row. None means that the function does not apply."""
    count, answer = len(texts), next(iter(example.answers), None)
    prompt = [{"role": message.role, "content": message.text} for message in example.student.messages]
    columns = {"answer": answer, "solution": answer, "ground_truth": answer} | dict(example.fields)
    arguments: dict[str, Any] = {key: [value] * count for key, value in columns.items() if key != "prompt"}
    arguments |= {
        "prompts": [prompt] * count,
        "completions": [[{"role": "assistant", "content": text}] for text in texts],
        "completion_ids": [list(each) for each in ids],
        "trainer_state": SimpleNamespace(global_step=max(0, step - 1)),
    }
    try:
        values = function(**arguments)
        values = asyncio.run(values) if inspect.iscoroutine(values) else values
    except Exception as error:  # the user's function can raise anything
        raise UserError(f"the reward {name} raised {type(error).__name__}: {error}") from None
    try:
        numbers = [None if value is None else float(_not_text(value)) for value in values]
    except (TypeError, ValueError, RuntimeError):
        numbers = []
    if len(numbers) != count or isinstance(values, dict) or not all(math.isfinite(each or 0) for each in numbers):
        raise UserError(f"the reward {name} should return {count} finite number(s), and returned {values!r:.200}")
    return numbers


def _not_text(value: Any) -> Any:
    if isinstance(value, str):
        raise TypeError
    return value
