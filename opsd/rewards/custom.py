"""A user's reward function, called as TRL's GRPOTrainer calls one."""

import inspect
import logging
import math
from collections.abc import Callable, Iterator, Mapping
from types import SimpleNamespace
from typing import Any, NamedTuple

from opsd.data import as_plain_message
from opsd.errors import UserError
from opsd.plugins import FAILURES, fingerprint, import_plugin, what_happened, with_variables
from opsd.rewards.event_loop import CoroutineRunner, run_coroutine
from opsd.rewards.time_limit import TimeLimit
from opsd.types import EpisodeRecord, Example, Replies

log = logging.getLogger(__name__)


class Score(NamedTuple):
    value: float | None  # None means that the function does not apply
    feedback: str = ""


class CustomReward:
    def __init__(
        self,
        name: str,
        arguments: Mapping[str, Any] | None,
        setting: str,
        limit: TimeLimit,
        objects: Mapping[str, Any],
        run_async: CoroutineRunner | None = None,
    ) -> None:
        self._run_async = run_async or run_coroutine
        found = import_plugin(name, setting, objects)
        self.fingerprint = fingerprint(found, name in objects)
        self._name, self._function, self._limit = name, _made(found, arguments, setting, name), limit
        self._renamed: set[str] = set()

    def __call__(self, example: Example, replies: Replies, step: int) -> list[Score]:
        """One call for each group, so that a failure has a row."""
        name, count, arguments = self._name, len(replies.texts), self._arguments(example, replies, step)
        overdue = (
            f"the reward {name} did not return within reward.timeout ({self._limit.seconds or 0:g} s). "
            "Mend the function, or raise reward.timeout."
        )
        values = self._limit.run(lambda: self._call(arguments), example.origin, overdue)
        try:
            scores = [_as_score(value) for value in values]
        except (TypeError, ValueError, KeyError, RuntimeError, OverflowError):
            scores = []
        if len(scores) != count or isinstance(values, dict) or not all(math.isfinite(each or 0) for each, _ in scores):
            raise UserError(
                f"the reward {name} should return {count} finite number(s), or as many mappings of `score` and "
                f"`feedback`, and returned {values!r:.200}"
            )
        return scores

    def _call(self, arguments: dict[str, Any]) -> Any:
        try:
            parameters = inspect.signature(self._function).parameters
            if all(each.kind is not each.VAR_KEYWORD for each in parameters.values()):
                arguments = {key: value for key, value in arguments.items() if key in parameters}
            values = self._function(**arguments)
            values = self._run_async(values) if inspect.iscoroutine(values) else values
            return list(values) if isinstance(values, Iterator) else values
        except FAILURES as error:
            raise UserError(f"the reward {self._name} {what_happened(error)}") from None

    def _arguments(self, example: Example, replies: Replies, step: int) -> dict[str, Any]:
        count, answer = len(replies.texts), next(iter(example.answers), example.fields.get("answer"))
        messages = map(as_plain_message, example.student.messages)
        prompt = [{"role": message.role, "content": message.text} for message in messages]
        arguments: dict[str, Any] = {
            "prompts": [prompt] * count,
            "completions": [[{"role": "assistant", "content": text}] for text in replies.texts],
            "completion_ids": [list(each) for each in replies.ids],
            "trainer_state": SimpleNamespace(global_step=max(0, step - 1)),
        }
        if replies.episodes:
            arguments["completions"] = list(map(_turns_of, replies.episodes))
            arguments["environments"] = list(replies.environments)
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


def _turns_of(episode: EpisodeRecord) -> list[dict[str, Any]]:
    """List an episode's turns and observations as TRL does. A turn that calls has its calls apart from its words."""
    turns: list[dict[str, Any]] = []
    for exchange in episode.exchanges:
        turn: dict[str, Any] = {"role": "assistant", "content": exchange.text}
        if calls := [call for call in exchange.reply.calls if not call.problem]:
            turn["content"] = exchange.reply.text
            turn["tool_calls"] = [{"type": "function", "function": call.function} for call in calls]
        turns.append(turn)
        for message in exchange.observation.messages if exchange.observation else ():
            named = {"name": message.tool_name} if message.role == "tool" else {}
            turns.append({"role": message.role, **named, "content": message.text})
    return turns


def _made(found: Any, arguments: Mapping[str, Any] | None, setting: str, name: str) -> Callable[..., Any]:
    """With `arguments`, `found` is a function that makes the reward, as TRL's are."""
    if arguments is not None:
        arguments = with_variables(arguments, setting, name)
    try:
        function = found if arguments is None else found(**arguments)
    except FAILURES as error:
        raise UserError(f"{setting}: cannot load {name}: it {what_happened(error)}") from None
    if not callable(function):
        raise UserError(f"{setting}: {name} is a {type(function).__name__}, not a function.")
    return function


def _as_score(given: Any) -> Score:
    value, feedback = (given["score"], given.get("feedback")) if isinstance(given, Mapping) else (given, None)
    if isinstance(value, str) or not isinstance(feedback, str | None):
        raise TypeError
    return Score(None if value is None else float(value), (feedback or "").strip())
