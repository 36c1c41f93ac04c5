"""Users' reward functions, called with the arguments that TRL's `GRPOTrainer` passes."""

import inspect
import logging
import math
from collections.abc import Callable, Iterator, Mapping
from types import SimpleNamespace
from typing import Any, NamedTuple

from opsd.data import as_plain_message
from opsd.errors import UserError
from opsd.plugins import PLUGIN_ERRORS, describe_failure, fingerprint, import_plugin, resolve_env_references
from opsd.rewards.event_loop import CoroutineRunner, run_coroutine
from opsd.rewards.time_limit import TimeLimit
from opsd.types import EpisodeRecord, Example, Replies

log = logging.getLogger(__name__)


class Score(NamedTuple):
    """One reward function's result for one reply, with any feedback text that explains it."""

    value: float | None  # None means that the function does not apply
    feedback: str = ""


class CustomReward:
    """A user's reward function, wrapped with a time limit and with validation of what it returns.

    Attributes:
        fingerprint: A digest of the function, by which a resumed run notices that it has changed.
    """

    def __init__(
        self,
        name: str,
        arguments: Mapping[str, Any] | None,
        setting: str,
        limit: TimeLimit,
        objects: Mapping[str, Any],
        run_async: CoroutineRunner | None = None,
    ) -> None:
        """Load the function.

        Args:
            name: The function's import path, or its key in `objects`.
            arguments: If not None, `name` is a factory, which is called with these to make the function.
            setting: The setting that names the function, for error messages.
            limit: The time limit of each call.
            objects: The functions that were passed in from Python, by name.
            run_async: What runs the coroutine of an async function. The default is `run_coroutine`.
        """
        self._run_async = run_async or run_coroutine
        plugin = import_plugin(name, setting, objects)
        self.fingerprint = fingerprint(plugin, name in objects)
        self._name = name
        self._function = _build_function(plugin, arguments, setting, name)
        self._limit = limit
        self._warned_columns: set[str] = set()

    def __call__(self, example: Example, replies: Replies, step: int) -> list[Score]:
        """Score the replies to one row, and raise a `UserError` unless the function returns a valid score for each.

        The function is called once for each group rather than once for each batch, so that an error can name its row.
        """
        reply_count = len(replies.texts)
        arguments = self._build_arguments(example, replies, step)
        timeout_message = (
            f"the reward {self._name} did not return within reward.timeout ({self._limit.seconds or 0:g} s). "
            "Mend the function, or raise reward.timeout."
        )
        values = self._limit.run(lambda: self._call(arguments), example.origin, timeout_message)

        try:
            scores = [_as_score(value) for value in values]
        except (TypeError, ValueError, KeyError, RuntimeError, OverflowError):
            scores = []
        are_finite = all(math.isfinite(score.value or 0) for score in scores)
        if len(scores) != reply_count or isinstance(values, dict) or not are_finite:
            raise UserError(
                f"the reward {self._name} should return {reply_count} finite number(s), or as many mappings of "
                f"`score` and `feedback`, and returned {values!r:.200}"
            )
        return scores

    def _call(self, arguments: dict[str, Any]) -> Any:
        """Call the function with those arguments that it accepts, and turn any failure into a `UserError`.

        A coroutine is run to its end and an iterator is consumed, so that their errors are caught here too.
        """
        try:
            parameters = inspect.signature(self._function).parameters
            accepts_any_keyword = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
            if not accepts_any_keyword:
                arguments = {key: value for key, value in arguments.items() if key in parameters}
            values = self._function(**arguments)
            if inspect.iscoroutine(values):
                values = self._run_async(values)
            return list(values) if isinstance(values, Iterator) else values
        except PLUGIN_ERRORS as error:
            raise UserError(f"the reward {self._name} {describe_failure(error)}") from None

    def _build_arguments(self, example: Example, replies: Replies, step: int) -> dict[str, Any]:
        """Build the keyword arguments that TRL would pass to a reward function.

        All but `trainer_state` are lists with one item per reply. Each of the row's columns is an argument too. A
        column whose name is taken gets the prefix `row_`, with a warning.
        """
        reply_count = len(replies.texts)
        messages = [as_plain_message(message) for message in example.student.messages]
        prompt = [{"role": message.role, "content": message.text} for message in messages]
        arguments: dict[str, Any] = {
            "prompts": [prompt] * reply_count,
            "completions": [[{"role": "assistant", "content": text}] for text in replies.texts],
            "completion_ids": [list(token_ids) for token_ids in replies.ids],
            "trainer_state": SimpleNamespace(global_step=max(0, step - 1)),
        }
        if replies.episodes:
            arguments["completions"] = [_episode_messages(episode) for episode in replies.episodes]
            arguments["environments"] = list(replies.environments)

        # The gold answer goes by each of the names that published reward functions use for it.
        answer = example.answers[0] if example.answers else example.fields.get("answer")
        columns = {"answer": answer, "solution": answer, "ground_truth": answer} | dict(example.fields)
        columns.pop("prompt", None)
        for column, value in columns.items():
            key = column
            while key in arguments or key == "self" or (key != column and key in columns):
                key = f"row_{key}"
            if key != column and column not in self._warned_columns:
                self._warned_columns.add(column)
                log.warning(f"The reward {self._name} gets the column `{column}` as `{key}`, since its name is taken.")
            arguments[key] = [value] * reply_count
        return arguments


def _episode_messages(episode: EpisodeRecord) -> list[dict[str, Any]]:
    """Convert an episode's turns and observations to chat messages in TRL's format.

    A turn with well-formed tool calls lists them under `tool_calls`, and keeps only its other text as `content`.
    """
    messages: list[dict[str, Any]] = []
    for exchange in episode.exchanges:
        turn: dict[str, Any] = {"role": "assistant", "content": exchange.text}
        calls = [call for call in exchange.reply.calls if not call.problem]
        if calls:
            turn["content"] = exchange.reply.text
            turn["tool_calls"] = [{"type": "function", "function": call.function} for call in calls]
        messages.append(turn)

        if not exchange.observation:
            continue
        for message in exchange.observation.messages:
            name_field = {"name": message.tool_name} if message.role == "tool" else {}
            messages.append({"role": message.role, **name_field, "content": message.text})
    return messages


def _build_function(plugin: Any, arguments: Mapping[str, Any] | None, setting: str, name: str) -> Callable[..., Any]:
    """Return the reward function that an imported object stands for, or raise a `UserError`.

    Without `arguments`, that is the object itself. With them, the object is a factory, as some of TRL's rewards are,
    and is called to make the function. `setting` and `name` are for error messages.
    """
    if arguments is not None:
        arguments = resolve_env_references(arguments, setting, name)
    try:
        function = plugin if arguments is None else plugin(**arguments)
    except PLUGIN_ERRORS as error:
        raise UserError(f"{setting}: cannot load {name}: it {describe_failure(error)}") from None
    if not callable(function):
        raise UserError(f"{setting}: {name} is a {type(function).__name__}, not a function.")
    return function


def _as_score(result: Any) -> Score:
    """Convert a function's result for one reply, which is a number, None, or a mapping of `score` and `feedback`."""
    value = result
    feedback = None
    if isinstance(result, Mapping):
        value = result["score"]
        feedback = result.get("feedback")
    if isinstance(value, str) or not isinstance(feedback, str | None):
        raise TypeError
    number = None if value is None else float(value)
    return Score(number, (feedback or "").strip())
