"""Reads from a function's bytecode what it uses, without running it."""

import dis
import sys
from collections.abc import Collection, Iterator
from contextlib import suppress
from types import CodeType, FunctionType, ModuleType
from typing import Any


def enclosed_by(function: FunctionType) -> Iterator[Any]:
    """List a function's defaults, and the values of its closure."""
    yield from function.__defaults__ or ()
    yield from (function.__kwdefaults__ or {}).values()
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # the variable has no value yet
            yield cell.cell_contents


def sets_a_global(function: FunctionType) -> bool:
    return any(step.opname == "STORE_GLOBAL" for step in _steps_of(function.__code__))


def names_in(function: FunctionType, sought: Collection[str]) -> dict[str, Any]:
    """Map the globals that a function reads, and the members of modules, to their values.

    A member goes by its module's own name, as in "numpy.random", and one that is assigned to ends in " =". One that a
    module has imported by itself has that name only if it is among the `sought`.
    """
    names: dict[str, Any] = {}
    imported: dict[str, tuple[str, Any]] = {}  # by the function itself, under their local names
    name = ""
    value = None
    source = ""
    for step in _steps_of(function.__code__):
        if step.opname == "LOAD_GLOBAL":
            value = function.__globals__.get(step.argval)
            name = _public_name(value, sought) or step.argval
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


def _public_name(value: Any, sought: Collection[str]) -> str | None:
    """Name a module, or one of the functions that are looked for."""
    if issubclass(type(value), ModuleType):
        return vars(value).get("__name__")
    for name in sought:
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
