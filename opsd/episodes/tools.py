"""A tool's name and its schema, as TRL gives them to a chat template."""

import inspect
import typing
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from opsd.errors import UserError, first_line


@dataclass(frozen=True)
class Tool:
    """What a model is told of a function."""

    name: str
    schema: dict[str, Any]
    bound_arguments: frozenset[str]  # those that a partial has filled, which are not the model's to change


def describe_tool(function: Any, label: str) -> Tool:
    """Describe a function, a method, a partial or a callable instance. `label` begins the errors about it."""
    from transformers.utils import DocstringParsingException, TypeHintParsingException, get_json_schema

    if inspect.isclass(function):
        raise UserError(f"{label} is a class. Give a function, or give the class to rollout.environment.")
    if not callable(function):
        raise UserError(f"{label} is a {type(function).__name__}, not a function.")
    try:
        schema = get_json_schema(function if inspect.isroutine(function) else _as_function(function))
    except (DocstringParsingException, TypeHintParsingException, NameError, TypeError, ValueError) as error:
        raise UserError(
            f"{label} cannot be described to a model: {first_line(error).rstrip('.!')}. A tool needs a type hint for "
            "each argument, and a docstring that describes each under `Args:`."
        ) from None
    bound_arguments = frozenset(function.keywords if isinstance(function, partial) else ())
    return Tool(schema["function"]["name"], schema, bound_arguments)


def tool_methods(instance: Any) -> list[str]:
    """Name the methods that are an environment's tools, in TRL's order, which is the alphabet's."""
    if has_method(instance, "step"):
        return []
    names = [name for name, _ in inspect.getmembers(type(instance), inspect.isfunction)]
    return [name for name in names if not name.startswith("_") and name not in ("reset", "get_reward")]


def has_method(instance: Any, name: str) -> bool:
    """Return whether an object has a method, without running a property or `__getattr__`."""
    member = inspect.getattr_static(instance, name, None)
    return callable(member) or inspect.isroutine(member)


def _as_function(given: Any) -> Callable[..., Any]:
    """Return a function that looks like a partial or a callable instance, since transformers reads only functions."""
    inner = given.func if isinstance(given, partial) else given
    definition = inspect.unwrap(inner)
    if not inspect.isroutine(definition):
        definition = type(inner).__call__
    signature = inspect.signature(given)
    bound_arguments = given.keywords if isinstance(given, partial) else {}
    parameters = [parameter for name, parameter in signature.parameters.items() if name not in bound_arguments]

    def stand_in() -> None: ...

    stand_in.__name__ = getattr(given, "__name__", getattr(inner, "__name__", type(inner).__name__))
    stand_in.__doc__ = getattr(given, "__dict__", {}).get("__doc__") or definition.__doc__ or inner.__doc__
    stand_in.__annotations__ = typing.get_type_hints(definition)
    stand_in.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    return stand_in
