"""The creation and validation of an environment's instances, which later episodes reuse."""

import inspect
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from opsd.episodes.calling import Caller, CallPool, CallThread, UserCall, is_async
from opsd.episodes.jobs import CallTimeout
from opsd.episodes.tools import ToolDescription, describe_tool, has_method, tool_method_names
from opsd.errors import UserError
from opsd.plugins import PLUGIN_ERRORS, Plugin, describe_failure, failure_location

T = TypeVar("T")


@dataclass(eq=False)
class PooledInstance:
    """An instance of the user's environment, and the threads that call it. It is used by one episode at a time."""

    caller: Caller
    environment: Any = None  # None until it is first needed, and always in a run that has only tools


class EnvironmentFactory:
    """One factory of `rollout.environment`, and what is known about the environments that it creates.

    Attributes:
        name: The factory's import path, for messages.
        thread: The thread on which the factory and the environment's methods run.
        tool_methods: The methods that the model can call as tools, by name.
        has_step: Whether the environment has a `step` method.
        has_reward: Whether it has a `get_reward` method.
        has_async_methods: Whether any of its methods is async.
    """

    def __init__(self, plugin: Plugin, thread: CallThread, timeout: float | None) -> None:
        """Wrap the user's factory. Raise a `UserError` if it is not callable, or is already an environment instance."""
        self.name = plugin.name
        self.thread = thread
        self.tool_methods: dict[str, ToolDescription] = {}
        self.has_step = False
        self.has_reward = False
        self.has_async_methods = False
        self._plugin = plugin
        self._timeout = timeout
        self._instances: weakref.WeakSet[PooledInstance] = weakref.WeakSet()
        self._lock = threading.Lock()

        is_environment_instance = not inspect.isclass(plugin.target) and has_method(plugin.target, "reset")
        if not callable(plugin.target) or is_environment_instance:
            raise plugin.error(
                f"is a {type(plugin.target).__name__} object. Each episode needs an instance of its own, so give "
                "rollout.environment the class, or a function that makes one"
            )

    def inspect_first_instances(self, call_pool: CallPool, instances: list[PooledInstance]) -> None:
        """Create two environments, append them to `instances`, and record which methods and tools they have.

        It takes two to detect, at start-up, a factory that returns the same object every time.
        """
        for _ in range(2):
            instance = PooledInstance(Caller(call_pool))
            instances.append(instance)
            instance.caller.start(partial(self.create_environment, instance)).result()

        environment = instances[0].environment
        self.has_step = has_method(environment, "step")
        self.has_reward = has_method(environment, "get_reward")
        methods = inspect.getmembers(type(environment), callable)
        self.has_async_methods = any(is_async(method) for _, method in methods)
        for name in tool_method_names(environment):
            label = f"the environment {self.name} has no `step`, so its public methods are tools, but `{name}`"
            self.tool_methods[name] = describe_tool(getattr(environment, name), label)

    def create_environment(self, instance: PooledInstance) -> None:
        """Call the user's factory, on the thread that will call the environment, and store the result in `instance`.

        Raises a `UserError` if the result has no `reset`, or is an object that the factory has returned before.
        """
        environment = self.call(instance, "its factory", self._plugin.target, parse=lambda value: value)
        if not has_method(environment, "reset"):
            raise self._plugin.error(f"makes a {type(environment).__name__}, which has no `reset` method")
        with self._lock:
            if any(existing.environment is environment for existing in self._instances):
                raise self._plugin.error(
                    "returned the same object twice. Episodes run at the same time, so each needs a new instance"
                )
            instance.environment = environment
            self._instances.add(instance)

    def call(self, instance: PooledInstance, label: str, function: Callable[[], Any], parse: Callable[[Any], T]) -> T:
        """Call the factory, `reset`, `step` or `get_reward` on an instance's threads, and return its parsed result.

        Unlike a tool's failure, any error, timeout or invalid result here raises a `UserError`, which names the call by
        `label`.
        """
        try:
            value = instance.caller.call(UserCall(f"{label} of {self.name}", function, self.thread, self._timeout))
        except CallTimeout:
            limit = f"rollout.environment_timeout ({self._timeout:g} s)"
            raise self._plugin.error(f"is broken: {label} did not return within {limit}") from None
        except PLUGIN_ERRORS as error:
            raise self._plugin.error(f"is broken: {label} {describe_failure(error)}{failure_location(error)}") from None
        try:
            return parse(value)
        except UserError as error:
            raise self._plugin.error(f"is broken: {label} returned {value!r:.200}, but {error}") from None
