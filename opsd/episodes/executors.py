"""The execution of one episode's tool calls and environment methods, in the background."""

import json
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import groupby
from typing import Any, TypeVar

from opsd.confinement import SandboxError
from opsd.episodes.calling import CallThread, PendingWork, UserCall, is_async
from opsd.episodes.factories import EnvironmentFactory, PooledInstance
from opsd.episodes.jobs import CallTimeout
from opsd.episodes.reset_row import ResetRow
from opsd.episodes.return_values import parse_opening, parse_reward, parse_tool_result, parse_user_turn
from opsd.episodes.tools import ToolDescription
from opsd.errors import as_plain_text, blame
from opsd.plugins import PLUGIN_ERRORS, describe_failure, failure_location
from opsd.types import Call, ImageSource, Message, Observation

log = logging.getLogger(__name__)

T = TypeVar("T")


@dataclass(frozen=True)
class ToolResults:
    """The results of a turn's tool calls, with one message and one success flag per call."""

    observation: Observation
    succeeded: tuple[bool, ...]


@dataclass(frozen=True)
class CallableTool:
    """A tool that a model can call: its description, how to get its function, and the thread that it runs on."""

    description: ToolDescription
    get_function: Callable[[Any], Callable[..., Any]]  # takes the environment instance, since a tool may be its method
    thread: CallThread


@dataclass(frozen=True)
class Toolbox:
    """The tools that the episodes of one environment can call."""

    tools: Mapping[str, CallableTool]  # by name
    timeout: float | None  # for each call, in seconds
    logged_failures: set[tuple[str, str]] = field(default_factory=set)  # pairs of a tool's name and a kind of failure


class EpisodeExecutor:
    """The runner of the user's code for one episode: its `reset`, tool calls, `step` and `get_reward`.

    Each method starts its work in the background and returns at once. Take its result before calling the next.
    """

    def __init__(
        self, row: ResetRow, instance: PooledInstance, factory: EnvironmentFactory | None, toolbox: Toolbox
    ) -> None:
        self._row = row
        self._instance = instance
        self._factory = factory  # None in a run that has only tools
        self._toolbox = toolbox
        self.has_step = factory is not None and factory.has_step

    @property
    def environment(self) -> Any:
        """The user's environment object. It exists from `reset` on, and is None in a run that has only tools."""
        return self._instance.environment

    def reset(self) -> PendingWork[Observation | None]:
        """Start the environment's `reset`. The result is the observation to add to the prompt, or None."""
        if self._factory is None:
            return PendingWork.completed(None)
        return self._start(partial(self._reset, self._factory))

    def call(self, calls: Sequence[Call]) -> PendingWork[ToolResults]:
        """Start the tool calls of one turn. A call that fails gives an error message as its result."""
        return self._start(partial(self._run_calls, calls))

    def step(self, reply: str) -> PendingWork[Observation | None]:
        """Start the environment's `step` on the model's reply. The result is the next user turn, or None to end."""
        assert self._factory is not None
        step = partial(self.environment.step, reply)
        return self._start(partial(self._factory.call, self._instance, "step", step, parse_user_turn))

    def reward(self) -> PendingWork[float | None]:
        """Start the environment's `get_reward`. The result is None if it has no such method, or gives no reward."""
        if self._factory is None or not self._factory.has_reward:
            return PendingWork.completed(None)
        get_reward = self.environment.get_reward
        return self._start(partial(self._factory.call, self._instance, "get_reward", get_reward, parse_reward))

    def _start(self, work: Callable[[], T]) -> PendingWork[T]:
        """Start `work` in the background, so that any `UserError` from it names this episode's data row."""
        name_row_in_errors = blame(self._row.origin)
        return self._instance.caller.start(name_row_in_errors(work))

    def _reset(self, factory: EnvironmentFactory) -> Observation | None:
        """Create the environment if this is its first episode, and call its `reset` with the row's columns."""
        if self.environment is None:
            factory.create_environment(self._instance)
        arguments = self._row.arguments_for(self.environment.reset)
        reset = partial(self.environment.reset, **arguments)
        return factory.call(self._instance, "reset", reset, parse_opening)

    def _run_calls(self, calls: Sequence[Call]) -> ToolResults:
        """Run a turn's tool calls in order, and combine their results. Consecutive async calls run concurrently."""
        results: list[ToolResults] = []
        for are_async, consecutive_calls in groupby(calls, self._is_async):
            tasks = [partial(self._run_call, call) for call in consecutive_calls]
            if are_async:
                results += self._instance.caller.run_concurrently(tasks)
            else:
                results += [task() for task in tasks]

        messages: list[Message] = []
        images: list[ImageSource] = []
        succeeded: list[bool] = []
        for result in results:
            messages += result.observation.messages
            images += result.observation.images
            succeeded += result.succeeded
        return ToolResults(Observation(tuple(messages), tuple(images)), tuple(succeeded))

    def _is_async(self, call: Call) -> bool:
        """Return whether a call names a tool that exists and is async."""
        tool = self._toolbox.tools.get(call.name)
        return tool is not None and is_async(tool.get_function(self.environment))

    def _run_call(self, call: Call) -> ToolResults:
        """Run one tool call, and return its result as a message for the model.

        A malformed call, an unknown tool, a timeout or an exception becomes an error message in TRL's format. A
        `SandboxError` is raised instead, and so is whatever stops the run.
        """
        if call.problem:
            return _error_result(call, call.problem)
        if call.name not in self._toolbox.tools:
            return _error_result(call, f"Tool {call.name} not found.")
        try:
            return _tool_result(call, self._invoke_tool(call), succeeded=True)
        except CallTimeout:
            limit = f"{self._toolbox.timeout:g} s"
            self._log_first_failure(call, "overdue", f"did not return within rollout.tool_timeout ({limit})")
            return _error_result(call, f"Tool {call.name} timed out after {limit}.")
        except SandboxError:  # the machine is at fault, so every call would fail
            raise
        except PLUGIN_ERRORS as error:
            location = failure_location(error)
            kind = type(error).__name__ + location
            self._log_first_failure(call, kind, f"{describe_failure(error):.500}{location}")
            if isinstance(error, Exception):
                return _error_result(call, str(error))
            return _error_result(call, f"Tool {describe_failure(error)}")  # such as a call of `sys.exit`

    def _invoke_tool(self, call: Call) -> Any:
        """Call a tool's function with the model's JSON arguments, and return its raw value.

        The model may not override an argument that the user has bound with `functools.partial`: that is a `TypeError`.
        """
        tool = self._toolbox.tools[call.name]
        arguments = json.loads(call.arguments)
        overridden_names = sorted(tool.description.bound_arguments.intersection(arguments))
        if overridden_names:
            raise TypeError(f"{call.name}() got an unexpected keyword argument {overridden_names[0]!r}")
        function = partial(tool.get_function(self.environment), **arguments)
        user_call = UserCall(f"the tool {call.name}", function, tool.thread, self._toolbox.timeout)
        return self._instance.caller.call(user_call)

    def _log_first_failure(self, call: Call, kind: str, problem: str) -> None:
        """Warn about a tool's first failure of each kind, so that a bug cannot hide among the model's mistakes."""
        if (call.name, kind) in self._toolbox.logged_failures:
            return
        self._toolbox.logged_failures.add((call.name, kind))
        message = (
            f"{self._row.origin}: the tool {call.name}, given {call.arguments:.200}, {problem}. The model "
            "reads that as an error. Further such failures are only counted."
        )
        log.warning(as_plain_text(message))


def _error_result(call: Call, problem: str) -> ToolResults:
    """Return the result of a failed tool call, which the model sees as `{'error': problem}`, as in TRL."""
    return _tool_result(call, {"error": problem}, succeeded=False)


def _tool_result(call: Call, value: Any, succeeded: bool) -> ToolResults:
    """Wrap the value of one tool call as a tool message that carries the call's id and the tool's name."""
    observation = parse_tool_result(value)
    message = replace(observation.messages[0], call_id=call.id, tool_name=call.name)
    return ToolResults(replace(observation, messages=(message,)), (succeeded,))
