"""Makes the instances of an environment, and keeps them for later episodes."""

import inspect
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from opsd.episodes.calling import Caller, CallPool, Place, Request, is_async
from opsd.episodes.jobs import Overdue
from opsd.episodes.tools import Tool, describe_tool, has_method, tool_methods
from opsd.errors import UserError
from opsd.plugins import FAILURES, Plugin, place_of, what_happened

T = TypeVar("T")


@dataclass(eq=False)
class Seat:
    """An instance and the threads that serve it. One episode after the other is played in it."""

    caller: Caller
    instance: Any = None  # until its first episode, and in a run that has only tools


class Factory:
    """One environment of the settings. Two instances are made at once, to find its tools and its mistakes."""

    def __init__(self, plugin: Plugin, place: Place, seconds: float | None) -> None:
        self.name = plugin.name
        self.place = place
        self.methods: dict[str, Tool] = {}  # its tools, by their attributes
        self.has_step = False
        self.has_reward = False
        self.has_async_methods = False
        self._plugin = plugin
        self._seconds = seconds
        self._seats: weakref.WeakSet[Seat] = weakref.WeakSet()
        self._lock = threading.Lock()
        if not callable(plugin.target) or (not inspect.isclass(plugin.target) and has_method(plugin.target, "reset")):
            raise plugin.error(
                f"is a {type(plugin.target).__name__} object. Each episode needs an instance of its own, so give "
                "rollout.environment the class, or a function that makes one"
            )

    def examine(self, pool: CallPool, seats: list[Seat]) -> None:
        """Add the first two seats to `seats`, and learn from them what the environment offers."""
        for _ in range(2):
            seat = Seat(Caller(pool))
            seats.append(seat)
            seat.caller.start(partial(self.fill, seat)).result()
        instance = seats[0].instance
        self.has_step = has_method(instance, "step")
        self.has_reward = has_method(instance, "get_reward")
        self.has_async_methods = any(is_async(method) for _, method in inspect.getmembers(type(instance), callable))
        for method in tool_methods(instance):
            label = f"the environment {self.name} has no `step`, so its public methods are tools, but `{method}`"
            self.methods[method] = describe_tool(getattr(instance, method), label)

    def fill(self, seat: Seat) -> None:
        """Give a seat its instance, on the thread that will call it."""
        instance = self.call(seat, "its factory", self._plugin.target, lambda made: made)
        if not has_method(instance, "reset"):
            raise self._plugin.error(f"makes a {type(instance).__name__}, which has no `reset` method")
        with self._lock:
            if any(other.instance is instance for other in self._seats):
                raise self._plugin.error(
                    "returned the same object twice. Episodes run at the same time, so each needs a new instance"
                )
            seat.instance = instance
            self._seats.add(seat)

    def call(self, seat: Seat, method: str, function: Callable[[], Any], read: Callable[[Any], T]) -> T:
        """Call the factory or a method that is no tool, and `read` its result. Any failure is a `UserError`."""
        try:
            value = seat.caller.call(Request(f"{method} of {self.name}", function, self.place, self._seconds))
        except Overdue:
            limit = f"rollout.environment_timeout ({self._seconds:g} s)"
            raise self._plugin.error(f"is broken: {method} did not return within {limit}") from None
        except FAILURES as error:
            raise self._plugin.error(f"is broken: {method} {what_happened(error)}{place_of(error)}") from None
        try:
            return read(value)
        except UserError as error:
            raise self._plugin.error(f"is broken: {method} returned {value!r:.200}, but {error}") from None
