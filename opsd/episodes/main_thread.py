"""Tells which tools and environments need the main thread, on which TRL runs them all, one after the other."""

import dis
import inspect
import re
import sqlite3
import sys
import sysconfig
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from types import CodeType, FunctionType, ModuleType
from typing import Any

_WRONG_THREAD = re.compile("signal only works in main thread|SQLite objects created in a thread")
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
_LIBRARY_DEPTH = 3  # how many calls deep a library's functions are read


def why_main_thread(code: Any, is_read_by_rewards: bool = False) -> str | None:
    """Return what a tool or a factory uses that needs the main thread, or None.

    It reads the code and runs none of it, since a call that fails halfway may hide the error, or have done harm.
    Reward functions run on the main thread, so an environment that they read must open its connections there too.
    """
    return next(_Search(is_read_by_rewards).reasons(code, depth=0), None)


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

    def __init__(self, is_read_by_rewards: bool) -> None:
        self._is_read_by_rewards = is_read_by_rewards
        self._visited: dict[tuple[int, int], Any] = {}  # the objects stay alive, so that no id is used twice

    def reasons(self, value: Any, depth: int) -> Iterator[str]:
        if (id(value), depth) in self._visited or depth > _LIBRARY_DEPTH:
            return
        self._visited[id(value), depth] = value
        kind = type(value)
        if issubclass(kind, sqlite3.Connection | sqlite3.Cursor) and not depth:
            yield "a shared SQLite connection"
        elif kind is FunctionType:
            yield from self._reasons_in_function(value, depth)
        elif not depth:
            wrapped = inspect.getattr_static(value, "__wrapped__", None)
            if type(wrapped) is FunctionType and _CONNECT in _names_in(wrapped):  # as under `functools.cache`
                yield "a shared SQLite connection"
            for member in (wrapped, *_members_of(value)):
                yield from self.reasons(member, depth)

    def _reasons_in_function(self, function: FunctionType, depth: int) -> Iterator[str]:
        names = _names_in(function)
        is_library = _is_library(function.__code__.co_filename)
        yield from sorted(names.keys() & _ALARMS)
        if not is_library:
            yield from (name.removesuffix(" =") for name in sorted(names.keys() & _PROCESS_WIDE))
            if _CONNECT in names and (self._is_read_by_rewards or _sets_a_global(function)):
                yield "a shared SQLite connection"
        for value in names.values():
            yield from self.reasons(value, depth + is_library)
        # These come from whoever made the function, so a library's decorator leads back to the user's code.
        for value in _enclosed_by(function):
            yield from self.reasons(value, depth)


def _members_of(value: Any) -> list[Any]:
    """List what a partial, a method, a small collection, or a class or an instance of the user's consists of."""
    kind = type(value)
    if issubclass(kind, partial):
        return [value.func, *value.args, *value.keywords.values()]
    if inspect.ismethod(value):
        return [value.__func__, value.__self__]
    if kind in (staticmethod, classmethod):
        return [value.__func__]
    if kind is property:
        return [value.fget]
    if kind in (dict, list, tuple) and len(value) <= 100:  # a longer one is data
        return list(value.values() if kind is dict else value)
    if issubclass(kind, type):
        return [*vars(value).values(), *value.__bases__] if _is_users(value) else []
    return [kind, *getattr(value, "__dict__", {}).values()] if _is_users(kind) else []


def _is_users(kind: type) -> bool:
    if kind.__module__ in sys.builtin_module_names:
        return False
    return not _is_library(getattr(sys.modules.get(kind.__module__), "__file__", None) or "")


def _is_library(file: str) -> bool:
    return "-packages/" in file or file.startswith((sysconfig.get_path("stdlib"), "<frozen"))


def _enclosed_by(function: FunctionType) -> Iterator[Any]:
    yield from function.__defaults__ or ()
    yield from (function.__kwdefaults__ or {}).values()
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # the variable has no value yet
            yield cell.cell_contents


def _sets_a_global(function: FunctionType) -> bool:
    return any(step.opname == "STORE_GLOBAL" for step in _steps_of(function.__code__))


def _names_in(function: FunctionType) -> dict[str, Any]:
    """Map the globals that a function reads, and the members of modules, to their values.

    A member goes by its module's own name, however that was imported. One that is assigned to ends in " =".
    """
    names: dict[str, Any] = {}
    imported: dict[str, tuple[str, Any]] = {}  # by the function itself, under their local names
    name = ""
    value = None
    source = ""
    for step in _steps_of(function.__code__):
        if step.opname == "LOAD_GLOBAL":
            value = function.__globals__.get(step.argval)
            name = _public_name(value) or step.argval
        elif step.opname == "IMPORT_NAME":
            source = name = step.argval
            value = sys.modules.get(name)
        elif step.opname == "IMPORT_FROM":
            name = f"{source}.{step.argval}"
            value = getattr(sys.modules.get(source), "__dict__", {}).get(step.argval)
        elif step.opname in ("STORE_FAST", "STORE_DEREF") and name:
            imported[step.argval] = (name, value)
            name = ""
        elif step.opname.startswith(("LOAD_FAST", "LOAD_DEREF")) and step.argval in imported:
            name, value = imported[step.argval]
        elif step.opname in ("LOAD_ATTR", "LOAD_METHOD") and name and issubclass(type(value), ModuleType):
            name = f"{name}.{step.argval}"
            value = vars(value).get(step.argval)
        elif step.opname == "STORE_ATTR" and name:
            name = f"{name}.{step.argval} ="
        elif step.opname != "EXTENDED_ARG":
            name = ""
        if name:
            names[name] = value
    return names


def _public_name(value: Any) -> str | None:
    """Name a module, or one of the functions that are looked for."""
    if issubclass(type(value), ModuleType):
        return vars(value).get("__name__")
    for name in (*_ALARMS, *_PROCESS_WIDE, _CONNECT):
        module, _, member = name.rpartition(".")
        if value is not None and getattr(sys.modules.get(module), "__dict__", {}).get(member) is value:
            return name
    return None


def _steps_of(code: CodeType) -> Iterator[dis.Instruction]:
    """List the instructions of a function, and of the functions inside it."""
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _steps_of(constant)
