"""Runs one episode's tools and environment."""

import json
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import groupby
from typing import Any, TypeVar

from opsd.confinement import SandboxError
from opsd.episodes import returned
from opsd.episodes.calling import Pending, Place, Request, is_async
from opsd.episodes.factories import Factory, Seat
from opsd.episodes.jobs import Overdue
from opsd.episodes.reset_row import ResetRow
from opsd.episodes.tools import Tool
from opsd.errors import as_plain_text, blame
from opsd.plugins import FAILURES, place_of, what_happened
from opsd.types import Call, Observation

log = logging.getLogger(__name__)

T = TypeVar("T")


@dataclass(frozen=True)
class Results:
    observation: Observation  # a message for each call
    succeeded: tuple[bool, ...]


@dataclass(frozen=True)
class OfferedTool:
    tool: Tool
    function_in: Callable[[Any], Callable[..., Any]]  # from the environment's instance
    place: Place


@dataclass(frozen=True)
class Toolbox:
    """All that the episodes of one environment can call."""

    tools: Mapping[str, OfferedTool]  # by name
    seconds: float | None
    reported: set[tuple[str, str]] = field(default_factory=set)  # the failures that were logged, by tool and kind


class Host:
    """Each method returns at once. Its result must have been taken before the next is called."""

    def __init__(self, row: ResetRow, seat: Seat, factory: Factory | None, toolbox: Toolbox) -> None:
        self._row = row
        self._seat = seat
        self._factory = factory
        self._toolbox = toolbox
        self.has_step = factory is not None and factory.has_step

    @property
    def environment(self) -> Any:
        """The user's instance, if there is one, from `reset` on."""
        return self._seat.instance

    def reset(self) -> Pending[Observation | None]:
        if self._factory is None:
            return Pending.of(None)
        return self._start(partial(self._reset, self._factory))

    def call(self, calls: Sequence[Call]) -> Pending[Results]:
        return self._start(partial(self._answer_all, calls))

    def step(self, reply: str) -> Pending[Observation | None]:
        assert self._factory is not None
        step = partial(self.environment.step, reply)
        return self._start(partial(self._factory.call, self._seat, "step", step, returned.user_turn))

    def reward(self) -> Pending[float | None]:
        if self._factory is None or not self._factory.has_reward:
            return Pending.of(None)
        get_reward = self.environment.get_reward
        return self._start(partial(self._factory.call, self._seat, "get_reward", get_reward, returned.reward))

    def _start(self, work: Callable[[], T]) -> Pending[T]:
        return self._seat.caller.start(blame(self._row.origin)(work))

    def _reset(self, factory: Factory) -> Observation | None:
        if self.environment is None:
            factory.fill(self._seat)
        reset = partial(self.environment.reset, **self._row.arguments_for(self.environment.reset))
        return factory.call(self._seat, "reset", reset, lambda value: returned.user_turn(_unless_empty(value)))

    def _answer_all(self, calls: Sequence[Call]) -> Results:
        """Run a turn's calls in order, but async ones that follow each other at once."""
        answers: list[Results] = []
        for are_async, neighbours in groupby(calls, self._is_async):
            tasks = [partial(self._answer, call) for call in neighbours]
            answers += self._seat.caller.together(tasks) if are_async else [task() for task in tasks]
        messages = tuple(message for answer in answers for message in answer.observation.messages)
        images = tuple(image for answer in answers for image in answer.observation.images)
        return Results(Observation(messages, images), tuple(answer.succeeded[0] for answer in answers))

    def _is_async(self, call: Call) -> bool:
        offered = self._toolbox.tools.get(call.name)
        return offered is not None and is_async(offered.function_in(self.environment))

    def _answer(self, call: Call) -> Results:
        """Run one call. Whatever goes wrong becomes an error for the model to read, in TRL's form."""
        if call.problem:
            return _failure(call, call.problem)
        if call.name not in self._toolbox.tools:
            return _failure(call, f"Tool {call.name} not found.")
        try:
            return _results(call, self._run(call), succeeded=True)
        except Overdue:
            seconds = f"{self._toolbox.seconds:g} s"
            self._report(call, "overdue", f"did not return within rollout.tool_timeout ({seconds})")
            return _failure(call, f"Tool {call.name} timed out after {seconds}.")
        except SandboxError:  # the machine is at fault, so every call would fail
            raise
        except FAILURES as error:
            place = place_of(error)
            self._report(call, type(error).__name__ + place, f"{what_happened(error):.500}{place}")
            return _failure(call, str(error) if isinstance(error, Exception) else f"Tool {what_happened(error)}")

    def _run(self, call: Call) -> Any:
        offered = self._toolbox.tools[call.name]
        arguments = json.loads(call.arguments)
        if bound := sorted(offered.tool.bound_arguments.intersection(arguments)):
            raise TypeError(f"{call.name}() got an unexpected keyword argument {bound[0]!r}")
        function = partial(offered.function_in(self.environment), **arguments)
        return self._seat.caller.call(Request(f"the tool {call.name}", function, offered.place, self._toolbox.seconds))

    def _report(self, call: Call, kind: str, problem: str) -> None:
        """Log a tool's first failure of each kind, since a bug would otherwise hide among the model's mistakes."""
        if (call.name, kind) in self._toolbox.reported:
            return
        self._toolbox.reported.add((call.name, kind))
        log.warning(
            as_plain_text(
                f"{self._row.origin}: the tool {call.name}, given {call.arguments:.200}, {problem}. The model "
                "reads that as an error. Further such failures are only counted."
            )
        )


def _unless_empty(value: Any) -> Any:
    return None if isinstance(value, str | list) and not value else value


def _failure(call: Call, problem: str) -> Results:
    return _results(call, {"error": problem}, succeeded=False)


def _results(call: Call, value: Any, succeeded: bool) -> Results:
    observation = returned.tool_result(value)
    message = replace(observation.messages[0], call_id=call.id, tool_name=call.name)
    return Results(replace(observation, messages=(message,)), (succeeded,))
