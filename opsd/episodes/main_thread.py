"""Tells which tools and environments need the main thread, on which TRL runs them all, one after the other."""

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

from opsd.episodes.bytecode import enclosed_by, names_in, sets_a_global
from opsd.plugins import definition_of

_WRONG_THREAD = re.compile(
    "signal only works in main thread|SQLite objects created in a thread|There is no current event loop in thread"
)
_ALARMS = {"signal.SIGALRM", "signal.alarm", "signal.setitimer"}
# These change the whole process, so two calls at once would spoil each other's results.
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
_CONNECT = "sqlite3.connect"
_MAIN_LOOP = "asyncio.get_event_loop"
_SOUGHT = {*_ALARMS, *_PROCESS_WIDE, _CONNECT, _MAIN_LOOP}
_SHARED_CONNECTION = "a shared SQLite connection"
_MOST_ITEMS = 100  # of a collection that is searched. A longer one is data.
_LIBRARY_DEPTH = 3  # how many calls deep a library's functions are read


def why_main_thread(code: Any, is_read_by_rewards: bool = False) -> str | None:
    """Return what a tool or a factory uses that needs the main thread, or None.

    It reads the code and runs none of it, since a call that fails halfway may hide the error, or have done harm.
    Reward functions run on the main thread, so an environment that they read must open its connections there too.
    """
    return next(_Search(code, is_read_by_rewards).reasons(), None)


def is_on_wrong_thread(outcome: Future[Any]) -> bool:
    """Return whether a call has raised, or has caught and returned, Python's complaint about its thread."""
    error = outcome.exception()
    if error:
        said = [error, error.__context__]
    else:
        result = outcome.result()
        said = list(result.values()) if isinstance(result, dict) else [result]
    return any(_WRONG_THREAD.search(str(item)) for item in said if isinstance(item, str | BaseException))


class _Search:
    """Follows the names that code reads. Of libraries it reads plain functions alone, and only for alarms."""

    def __init__(self, code: Any, is_read_by_rewards: bool) -> None:
        self._is_read_by_rewards = is_read_by_rewards
        self._package = _package_of(definition_of(code))  # it counts as the user's, even if it is installed
        self._waiting = deque([(code, 0)])  # each with the number of library calls that lead to it

    def reasons(self) -> Iterator[str]:
        visited: dict[tuple[int, int], Any] = {}  # the objects stay alive, so that no id is used twice
        while self._waiting:
            value, depth = self._waiting.popleft()
            if (id(value), depth) in visited or depth > _LIBRARY_DEPTH:
                continue
            visited[id(value), depth] = value
            if type(value) is FunctionType:
                yield from self._reasons_in_function(value, depth)
            elif not depth:
                yield from self._reasons_in_object(value)

    def _reasons_in_function(self, function: FunctionType, depth: int) -> Iterator[str]:
        names = names_in(function, _SOUGHT)
        is_users = self._is_users(function)
        yield from sorted(names.keys() & _ALARMS)
        if is_users:
            yield from (name.removesuffix(" =") for name in sorted(names.keys() & _PROCESS_WIDE))
            if _MAIN_LOOP in names and not inspect.iscoroutinefunction(function):
                yield _MAIN_LOOP
            if _CONNECT in names and (self._is_read_by_rewards or sets_a_global(function)):
                yield _SHARED_CONNECTION
        self._waiting += [(value, depth if is_users else depth + 1) for value in names.values()]
        # These come from whoever made the function, so a library's decorator leads back to the user's code.
        self._waiting += [(value, depth) for value in enclosed_by(function)]

    def _reasons_in_object(self, value: Any) -> Iterator[str]:
        if issubclass(type(value), sqlite3.Connection | sqlite3.Cursor):
            yield _SHARED_CONNECTION
        if issubclass(type(value), asyncio.AbstractEventLoop):
            yield "an event loop of its own"
        wrapped = inspect.getattr_static(value, "__wrapped__", None)
        if type(wrapped) is FunctionType and _CONNECT in names_in(wrapped, _SOUGHT):  # as under `functools.cache`
            yield _SHARED_CONNECTION
        self._waiting += [(member, 0) for member in (wrapped, *self._members_of(value))]

    def _members_of(self, value: Any) -> list[Any]:
        """List what a partial, a method, a small collection, or a class or an instance of the user's consists of."""
        kind = type(value)
        if issubclass(kind, partial):
            return [value.func, *value.args, *value.keywords.values()]
        if kind is MethodType:
            return [value.__func__, value.__self__]
        if kind in (staticmethod, classmethod):
            return [value.__func__]
        if kind is property:
            return [value.fget]
        if kind in (dict, list, tuple) and len(value) <= _MOST_ITEMS:
            return list(value.values() if kind is dict else value)
        if issubclass(kind, type):
            return [*vars(value).values(), *value.__bases__] if self._is_users(value) else []
        return [kind, *getattr(value, "__dict__", {}).values()] if self._is_users(kind) else []

    def _is_users(self, definition: Any) -> bool:
        package = _package_of(definition)
        if package == "opsd" or package in sys.stdlib_module_names:
            return False
        file = getattr(sys.modules.get(package), "__dict__", {}).get("__file__") or ""
        return package == self._package or {"site-packages", "dist-packages"}.isdisjoint(Path(file).parts)


def _package_of(definition: Any) -> str:
    """Return the top package of a class or a function. A decorator's wrapper belongs to the decorator's."""
    module = getattr(definition, "__module__", None)
    if type(definition) is FunctionType:
        module = definition.__globals__.get("__name__")
    return str(module).partition(".")[0]
