"""A user's reward function, called as TRL's GRPOTrainer calls one."""

import asyncio
import importlib
import inspect
import logging
import math
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from opsd.errors import UserError
from opsd.rewards.time_limit import TimeLimit
from opsd.types import Example, Replies

log = logging.getLogger(__name__)

# A user's code can raise anything. Ctrl-C and a request to stop are not its failures.
_FAILURES = (Exception, SystemExit, asyncio.CancelledError)


class CustomReward:
    def __init__(self, name: str, arguments: Mapping[str, Any] | None, setting: str, limit: TimeLimit) -> None:
        self._name, self._function, self._limit = name, import_reward(name, arguments, setting), limit
        self._renamed: set[str] = set()

    def __call__(self, example: Example, replies: Replies, step: int) -> list[float | None]:
        """One call for each group, so that a failure has a row. None means that the function does not apply."""
        name, count, arguments = self._name, len(replies.texts), self._arguments(example, replies, step)
        overdue = (
            f"the reward {name} did not return within reward.timeout ({self._limit.seconds or 0:g} s). "
            "Mend the function, or raise reward.timeout."
        )
        values = self._limit.run(lambda: self._call(arguments), example.origin, overdue)
        try:
            numbers = [None if value is None else float(_not_text(value)) for value in values]
        except (TypeError, ValueError, RuntimeError, OverflowError):
            numbers = []
        if len(numbers) != count or isinstance(values, dict) or not all(math.isfinite(each or 0) for each in numbers):
            raise UserError(f"the reward {name} should return {count} finite number(s), and returned {values!r:.200}")
        return numbers

    def _call(self, arguments: dict[str, Any]) -> Any:
        try:
            parameters = inspect.signature(self._function).parameters
            if all(each.kind is not each.VAR_KEYWORD for each in parameters.values()):
                arguments = {key: value for key, value in arguments.items() if key in parameters}
            values = self._function(**arguments)
            values = asyncio.run(values) if inspect.iscoroutine(values) else values
            return list(values) if isinstance(values, Iterator) else values
        except _FAILURES as error:
            raise UserError(f"the reward {self._name} {_what_happened(error)}") from None

    def _arguments(self, example: Example, replies: Replies, step: int) -> dict[str, Any]:
        count, answer = len(replies.texts), next(iter(example.answers), example.fields.get("answer"))
        prompt = [{"role": message.role, "content": message.text} for message in example.student.messages]
        arguments: dict[str, Any] = {
            "prompts": [prompt] * count,
            "completions": [[{"role": "assistant", "content": text}] for text in replies.texts],
            "completion_ids": [list(each) for each in replies.ids],
            "trainer_state": SimpleNamespace(global_step=max(0, step - 1)),
        }
        columns = {"answer": answer, "solution": answer, "ground_truth": answer} | dict(example.fields)
        columns.pop("prompt", None)
        for column, value in columns.items():
            key = column
            while key in arguments or key == "self" or (key != column and key in columns):
                key = f"row_{key}"
            if key != column and column not in self._renamed:
                self._renamed.add(column)
                log.warning(f"The reward {self._name} gets the column `{column}` as `{key}`, since its name is taken.")
            arguments[key] = [value] * count
        return arguments


def import_reward(path: str, arguments: Mapping[str, Any] | None, setting: str) -> Callable[..., Any]:
    """`path` is `module:name` or `module.name`. With `arguments`, it names a function that makes the reward."""
    module, _, name = path.rpartition(":" if ":" in path else ".")
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    try:
        function = getattr(importlib.import_module(module), name)
        function = function if arguments is None else function(**arguments)
    except SystemExit as error:
        raise UserError(f"{setting}: cannot load {path}: it {_what_happened(error)}") from None
    except _FAILURES as error:
        raise UserError(f"{setting}: cannot load {path}: {type(error).__name__}: {error}") from None
    if not callable(function):
        raise UserError(f"{setting}: {path} is a {type(function).__name__}, not a function.")
    return function


def _what_happened(error: BaseException) -> str:
    if isinstance(error, SystemExit):
        return f"called sys.exit({'' if error.code is None else repr(error.code)})"
    return f"raised {type(error).__name__}: {error}"


def _not_text(value: Any) -> Any:
    if isinstance(value, str):
        raise TypeError
    return value
