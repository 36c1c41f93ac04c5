"""Static inspection of a function's bytecode, to find what it uses without running it."""

import dis
import sys
from collections.abc import Collection, Iterator
from contextlib import suppress
from types import CodeType, FunctionType, ModuleType
from typing import Any


def captured_values(function: FunctionType) -> Iterator[Any]:
    """Yield the values that a function carries with it: its default arguments, and the variables of its closure."""
    yield from function.__defaults__ or ()
    yield from (function.__kwdefaults__ or {}).values()
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # the variable has no value yet
            yield cell.cell_contents


def sets_a_global(function: FunctionType) -> bool:
    """Return whether a function, or one that is nested in it, assigns to a global variable."""
    return any(instruction.opname == "STORE_GLOBAL" for instruction in _instructions(function.__code__))


def referenced_names(function: FunctionType, known_names: Collection[str]) -> dict[str, Any]:
    """Map the globals, imports and module attributes that a function's bytecode refers to, to their current values.

    A module attribute is listed under the module's real name, so `np.random` becomes "numpy.random". One that the
    function assigns to gets the suffix " =", as in "sys.stdout =".

    Args:
        function: The function to inspect, together with the functions nested in it.
        known_names: Dotted names to recognise by their values. A global from `from random import seed` is listed as
            "random.seed" if that is among them, and otherwise as "seed".
    """
    names: dict[str, Any] = {}
    # The dotted name and the value of each local variable that was assigned one, as by an `import` in the function.
    local_aliases: dict[str, tuple[str, Any]] = {}
    # The dotted name and the value that the last instruction put on the stack. The name is empty for anything else.
    name = ""
    value = None
    imported_module = ""
    for instruction in _instructions(function.__code__):
        opname = instruction.opname
        argument = instruction.argval
        if opname == "LOAD_GLOBAL":
            value = function.__globals__.get(argument)
            name = _canonical_name(value, known_names) or argument
        elif opname == "IMPORT_NAME":
            imported_module = argument
            name = argument
            value = sys.modules.get(name)
        elif opname == "IMPORT_FROM":
            name = f"{imported_module}.{argument}"
            value = module_attribute(imported_module, argument)
        elif opname in ("STORE_FAST", "STORE_DEREF") and name:
            local_aliases[argument] = (name, value)
            name = ""
        elif opname.startswith(("LOAD_FAST", "LOAD_DEREF")) and argument in local_aliases:
            name, value = local_aliases[argument]
        elif opname in ("LOAD_ATTR", "LOAD_METHOD") and name and issubclass(type(value), ModuleType):
            name = f"{name}.{argument}"
            value = vars(value).get(argument)
        elif opname == "STORE_ATTR" and name:
            name = f"{name}.{argument} ="
        elif opname != "EXTENDED_ARG":
            name = ""
        if name:
            names[name] = value
    return names


def module_attribute(module_name: str, attribute: str) -> Any:
    """Return an attribute of a module that is already imported, or None. This triggers no import, even a lazy one."""
    module_dict = getattr(sys.modules.get(module_name), "__dict__", {})
    return module_dict.get(attribute)


def _canonical_name(value: Any, known_names: Collection[str]) -> str | None:
    """Return the real name of a module, or the one of the dotted `known_names` that refers to `value`, or None."""
    if issubclass(type(value), ModuleType):
        return vars(value).get("__name__")
    for name in known_names:
        module_name, _, attribute = name.rpartition(".")
        if value is not None and module_attribute(module_name, attribute) is value:
            return name
    return None


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    """Yield the bytecode instructions of a function, and then those of the functions nested in it."""
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)
