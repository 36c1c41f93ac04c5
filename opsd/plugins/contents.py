"""Digests of a plug-in that was passed as a Python object: its bytecode, and the values that it uses."""

import dataclasses
import dis
import hashlib
import inspect
import sys
from argparse import Namespace
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum
from functools import partial
from pathlib import PurePath
from re import Pattern
from types import CodeType, FunctionType, SimpleNamespace
from typing import Any

_LITERALS = (bool, int, float, complex, str, bytes, type(None), range, Enum, PurePath)


@dataclass(frozen=True)
class Contents:
    """The digests by which a resumed run notices that a Python object has changed."""

    bytecode: str  # of the object, and of the user's functions and classes that it uses
    values: dict[str, str]  # of each variable, default, attribute and bound argument that this code uses, by name


def object_contents(target: Any) -> Contents:
    """Hash the current code and values of a function, class, partial, bound method or instance."""
    walk = _ObjectWalker(target)
    walk.visit(target, "")
    return Contents(_digest(walk.code), walk.values)


def definition_of(target: Any) -> Any:
    """Return the function or the class behind a partial, a method or an instance."""
    if isinstance(target, partial):
        return definition_of(target.func)
    if inspect.isroutine(target) or inspect.isclass(target):
        return inspect.unwrap(target)
    return type(target)


class _ObjectWalker:
    """A traversal of everything that an object uses, which collects bytecode and the digests of values.

    It enters only the user's code: that of the object's module and of the main script.
    """

    def __init__(self, target: Any) -> None:
        self._modules = {_module_of(target), "__main__"}
        self._visited: dict[int, Any] = {}  # the objects stay alive, so that no id is used twice
        self.code: list[Any] = []
        self.values: dict[str, str] = {}

    def visit(self, value: Any, name: str) -> None:
        """Record a value that the user's code knows as `name`: hash it if it is data, and enter it if it is code."""
        if not self._is_user_code(value):
            # Several values can share a name, so each digest builds on the one before.
            previous_digest = self.values.get(name)
            plain_data = self._to_plain_data(value, frozenset())
            self.values[name] = _digest([previous_digest, plain_data])
            return
        if id(value) in self._visited:
            return
        self._visited[id(value)] = value
        for member_name, member in self._members(value):
            self.visit(member, member_name)

    def _is_user_code(self, value: Any) -> bool:
        """Return whether `value` is a partial, a bound method, or is defined in one of the user's modules."""
        if isinstance(value, partial) or inspect.ismethod(value):
            return True
        if isinstance(value, _LITERALS):
            return False
        return _module_of(value) in self._modules

    def _members(self, value: Any) -> Iterator[tuple[str, Any]]:
        """Yield the name and value of everything that a piece of the user's code uses.

        A function's bytecode is recorded on the way. The names appear in messages about what has changed.
        """
        if isinstance(value, partial):
            yield "its function", value.func
            yield "its arguments", value.args
            yield from value.keywords.items()
        elif inspect.ismethod(value):
            yield value.__name__, value.__func__
            yield "self", value.__self__
        elif isinstance(value, FunctionType):
            self.code.append(_bytecode(value.__code__))
            yield from _variables_of(value)
        elif inspect.isclass(value):
            yield from ((base.__name__, base) for base in value.__bases__)
            for name, member in vars(value).items():
                # A property or a static method stands for its function.
                function = getattr(member, "fget", getattr(member, "__func__", member))
                if isinstance(function, FunctionType) or not name.startswith("_"):
                    yield f"{value.__name__}.{name}", function
        else:
            yield type(value).__name__, type(value)
            if inspect.isroutine(definition_of(value)) or hasattr(value, "__wrapped__"):
                yield "its function", inspect.unwrap(value)
            if isinstance(value, tuple | list | dict):
                yield type(value).__name__, list(value.items() if isinstance(value, dict) else value)
            yield from ((f"self.{name}", member) for name, member in _attributes_of(value).items())

    def _to_plain_data(self, value: Any, enclosing: frozenset[int]) -> Any:
        """Convert a value to nested lists whose `repr` is the same in every process.

        Of a library's object, such as a client, only the type is kept. `enclosing` has the ids of the containers around
        `value`, to break cycles.
        """
        if isinstance(value, _LITERALS):
            return repr(value)
        if id(value) in enclosing:
            return "itself"
        convert = partial(self._to_plain_data, enclosing=enclosing | {id(value)})
        if self._is_user_code(value):
            self.visit(value, "")
            return getattr(definition_of(value), "__qualname__", None)
        if inspect.isroutine(value) or inspect.isclass(value) or inspect.ismodule(value):
            return getattr(value, "__name__", type(value).__name__)
        if isinstance(value, Pattern):
            return [value.pattern, value.flags]
        if isinstance(value, Mapping):
            return [[convert(key), convert(item)] for key, item in value.items()]
        if isinstance(value, list | tuple):
            return [convert(item) for item in value]
        if isinstance(value, set | frozenset):
            return sorted(repr(convert(item)) for item in value)
        libraries = {kind.__module__.partition(".")[0] for kind in type(value).__mro__}
        if "torch" in libraries and hasattr(value, "numpy"):
            return convert(value.detach().cpu().double().numpy())
        if "numpy" in libraries and hasattr(value, "tobytes"):
            if value.dtype.hasobject:
                return [value.shape, convert(value.tolist())]
            return [value.shape, hashlib.sha256(value.tobytes()).hexdigest()]
        if dataclasses.is_dataclass(value) or isinstance(value, Namespace | SimpleNamespace) or "pydantic" in libraries:
            return convert(_attributes_of(value))
        return type(value).__qualname__


def _module_of(value: Any) -> str | None:
    """Return the name of the module that defines the function or class behind `value`."""
    return getattr(definition_of(value), "__module__", None)


def _variables_of(function: FunctionType) -> Iterator[tuple[str, Any]]:
    """Yield the name and value of a function's defaults, its closure's variables, and the globals that it uses."""
    code = function.__code__
    positional = code.co_varnames[: code.co_argcount]
    yield from zip(reversed(positional), reversed(function.__defaults__ or ()), strict=False)
    yield from (function.__kwdefaults__ or {}).items()
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # the variable has no value yet
            yield name, cell.cell_contents
    for name in sorted(_global_names(code) & function.__globals__.keys()):
        yield name, function.__globals__[name]


def _attributes_of(instance: Any) -> dict[str, Any]:
    """Return an instance's attributes by name, without the tensors and hooks of a torch module that trains."""
    if dataclasses.is_dataclass(instance):
        return {field.name: getattr(instance, field.name, None) for field in dataclasses.fields(instance)}
    attributes = dict(getattr(instance, "__dict__", {}))
    if _is_trainable_module(instance):
        # Its tensors are state, which checkpoints keep, and torch numbers its hooks anew in each process.
        bookkeeping = vars(sys.modules["torch"].nn.Module()).keys() - {"_modules", "training"}
        attributes = {name: value for name, value in attributes.items() if name not in bookkeeping}
        attributes["modules()"] = _settings_of_layers(instance)
    return attributes


def _settings_of_layers(module: Any) -> list[str]:
    """Describe the settings of each built-in torch layer in a module, such as a dropout's rate.

    Containers are left out, since their description includes their device.
    """
    layers = [layer for layer in module.modules() if type(layer).__module__.startswith("torch.nn.")]
    return [f"{type(layer).__name__} {layer.extra_repr()}" for layer in layers if not hasattr(layer, "__getitem__")]


def _is_trainable_module(instance: Any) -> bool:
    """Return whether `instance` is a `torch.nn.Module` with a parameter that requires gradient."""
    torch = sys.modules.get("torch")  # this package must not import torch, and without torch no module can exist
    if torch is None or not isinstance(instance, torch.nn.Module):
        return False
    return any(parameter.requires_grad for parameter in instance.parameters())


def _global_names(code: CodeType) -> set[str]:
    """Return the names of the global variables that code loads, in its lambdas and comprehensions too."""
    names = set()
    for instruction in dis.get_instructions(code):
        if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            names.add(instruction.argval)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            names |= _global_names(constant)
    return names


def _bytecode(code: CodeType) -> list[Any]:
    """Return a code object's instructions, names and constants, without its file and line numbers."""
    constants: list[Any] = []
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            constants.append(_bytecode(constant))
        elif isinstance(constant, frozenset):  # its order differs between processes
            constants.append(sorted(map(repr, constant)))
        else:
            constants.append(constant)
    return [code.co_code, code.co_names, constants]


def _digest(content: Any) -> str:
    """Return the SHA-256 of a value's `repr`."""
    return hashlib.sha256(repr(content).encode(errors="backslashreplace")).hexdigest()
