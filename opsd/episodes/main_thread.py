"""The detection of tools and environments that work only on the main thread.

TRL runs all of them there, one after the other, so code that was written for TRL may rely on it.
"""

import asyncio
import inspect
import re
import sqlite3
import sys
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from types import FunctionType, MethodType
from typing import Any

from opsd.episodes.bytecode import captured_values, module_attribute, referenced_names, sets_a_global
from opsd.plugins import definition_of

_WRONG_THREAD_ERROR = re.compile(
    "signal only works in main thread|SQLite objects created in a thread|There is no current event loop in thread"
)
_ALARMS = {"signal.SIGALRM", "signal.alarm", "signal.setitimer"}
# These change the whole process, so two concurrent calls would spoil each other's results.
_PROCESS_WIDE = {
    "contextlib.chdir",
    "contextlib.redirect_stderr",
    "contextlib.redirect_stdout",
    "matplotlib.pyplot",
    "numpy.random.seed",
    "os.chdir",
    "random.seed",
    "signal.signal",
    "sys.stdout =",
    "torch.manual_seed",
}
_SQLITE_CONNECT = "sqlite3.connect"
_GET_EVENT_LOOP = "asyncio.get_event_loop"
_KNOWN_NAMES = {*_ALARMS, *_PROCESS_WIDE, _SQLITE_CONNECT, _GET_EVENT_LOOP}
_SHARED_CONNECTION = "a shared SQLite connection"
_MAX_COLLECTION_SIZE = 100  # a longer list, tuple or dict is taken for data, and is not searched
_MAX_LIBRARY_DEPTH = 3  # how many calls deep the search follows a library's functions


def why_main_thread(code: Any, is_used_by_rewards: bool = False) -> str | None:
    """Return the name of something that a tool or environment uses and that needs the main thread, or None.

    This inspects the code and runs none of it, since a call that fails halfway may hide its error or have done harm.

    Args:
        code: The tool, or the environment's factory.
        is_used_by_rewards: Whether the user's reward functions are passed this environment. They run on the main
            thread, so it must open its SQLite connections there too.
    """
    reasons = _MainThreadSearch(code, is_used_by_rewards).reasons()
    return next(reasons, None)


def is_on_wrong_thread(outcome: Future[Any]) -> bool:
    """Return whether a finished call failed with one of Python's errors about running on the wrong thread.

    The error also counts if the call caught it and returned its text, by itself or as a value of a dict.
    """
    error = outcome.exception()
    if error:
        candidates = [error, error.__context__]
    else:
        result = outcome.result()
        candidates = list(result.values()) if isinstance(result, dict) else [result]
    messages = (str(candidate) for candidate in candidates if isinstance(candidate, str | BaseException))
    return any(_WRONG_THREAD_ERROR.search(message) for message in messages)


class _MainThreadSearch:
    """A breadth-first search through everything that a piece of code refers to, for features that need the main thread.

    In libraries it follows only plain functions, and looks only for alarm signals.
    """

    def __init__(self, code: Any, is_used_by_rewards: bool) -> None:
        self._is_used_by_rewards = is_used_by_rewards
        self._user_package = _top_package(definition_of(code))  # counts as the user's code even if it is installed
        self._queue = deque([(code, 0)])  # each object with its depth: the number of library calls that lead to it

    def reasons(self) -> Iterator[str]:
        """Yield the name of each feature that needs the main thread, as the search finds it."""
        visited: dict[tuple[int, int], Any] = {}  # keeps the objects alive, so that no id is used twice
        while self._queue:
            value, depth = self._queue.popleft()
            if (id(value), depth) in visited or depth > _MAX_LIBRARY_DEPTH:
                continue
            visited[id(value), depth] = value
            if type(value) is FunctionType:
                yield from self._search_function(value, depth)
            elif depth == 0:
                yield from self._search_object(value)

    def _search_function(self, function: FunctionType, depth: int) -> Iterator[str]:
        """Yield the main-thread features that a function's bytecode names, and queue all that it refers to."""
        names = referenced_names(function, _KNOWN_NAMES)
        is_user_code = self._is_user_code(function)
        yield from sorted(names.keys() & _ALARMS)
        if is_user_code:
            for name in sorted(names.keys() & _PROCESS_WIDE):
                yield name.removesuffix(" =")
            if _GET_EVENT_LOOP in names and not inspect.iscoroutinefunction(function):
                yield _GET_EVENT_LOOP
            if _SQLITE_CONNECT in names and (self._is_used_by_rewards or sets_a_global(function)):
                yield _SHARED_CONNECTION

        next_depth = depth if is_user_code else depth + 1
        self._queue += [(value, next_depth) for value in names.values()]
        # Captured values come from whoever made the function, so a library's decorator leads back to the user's code.
        self._queue += [(value, depth) for value in captured_values(function)]

    def _search_object(self, value: Any) -> Iterator[str]:
        """Yield a reason if an object is tied to one thread, as an SQLite connection is, and queue its members."""
        if issubclass(type(value), sqlite3.Connection | sqlite3.Cursor):
            yield _SHARED_CONNECTION
        if issubclass(type(value), asyncio.AbstractEventLoop):
            yield "an event loop of its own"
        # A wrapper such as `functools.cache` shares the connection that its function opens.
        wrapped = inspect.getattr_static(value, "__wrapped__", None)
        if type(wrapped) is FunctionType and _SQLITE_CONNECT in referenced_names(wrapped, _KNOWN_NAMES):
            yield _SHARED_CONNECTION
        self._queue.append((wrapped, 0))
        self._queue += [(member, 0) for member in self._members_of(value)]

    def _members_of(self, value: Any) -> list[Any]:
        """Return the objects inside a partial, a method, a small collection, or a class or instance of the user's."""
        value_type = type(value)
        if issubclass(value_type, partial):
            return [value.func, *value.args, *value.keywords.values()]
        if value_type is MethodType:
            return [value.__func__, value.__self__]
        if value_type in (staticmethod, classmethod):
            return [value.__func__]
        if value_type is property:
            return [value.fget]
        if value_type in (dict, list, tuple) and len(value) <= _MAX_COLLECTION_SIZE:
            return list(value.values() if value_type is dict else value)

        is_class = issubclass(value_type, type)
        if not self._is_user_code(value if is_class else value_type):
            return []
        if is_class:
            return [*vars(value).values(), *value.__bases__]
        return [value_type, *getattr(value, "__dict__", {}).values()]

    def _is_user_code(self, definition: Any) -> bool:
        """Return whether a class or function is the user's, and not opsd's, Python's or an installed library's."""
        package = _top_package(definition)
        if package == "opsd" or package in sys.stdlib_module_names:
            return False
        if package == self._user_package:
            return True
        package_file = module_attribute(package, "__file__") or ""
        return {"site-packages", "dist-packages"}.isdisjoint(Path(package_file).parts)


def _top_package(definition: Any) -> str:
    """Return the top-level package in which a class or function is defined.

    A decorator's wrapper belongs to the decorator's package, although it may copy the `__module__` of what it wraps.
    """
    module = getattr(definition, "__module__", None)
    if type(definition) is FunctionType:
        module = definition.__globals__.get("__name__")
    return str(module).partition(".")[0]
