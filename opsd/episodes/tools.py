"""The names and JSON schemas of tools, in the form in which TRL passes them to a chat template."""

import inspect
import typing
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from opsd.errors import UserError, first_line


@dataclass(frozen=True)
class ToolDescription:
    """A tool's name and JSON schema, which the model is shown."""

    name: str
    schema: dict[str, Any]
    bound_arguments: frozenset[str]  # those that a `functools.partial` has filled in, which the model may not override


def describe_tool(function: Any, label: str) -> ToolDescription:
    """Derive a tool's schema from the type hints and docstring of a function, method, partial or callable instance.

    If that is impossible, this raises a `UserError` whose message begins with `label`.
    """
    from transformers.utils import DocstringParsingException, TypeHintParsingException, get_json_schema

    if inspect.isclass(function):
        raise UserError(f"{label} is a class. Give a function, or give the class to rollout.environment.")
    if not callable(function):
        raise UserError(f"{label} is a {type(function).__name__}, not a function.")
    try:
        plain_function = function if inspect.isroutine(function) else _stand_in_function(function)
        schema = get_json_schema(plain_function)
    except (DocstringParsingException, TypeHintParsingException, NameError, TypeError, ValueError) as error:
        problem = first_line(error).rstrip(".!")
        raise UserError(
            f"{label} cannot be described to a model: {problem}. A tool needs a type hint for "
            "each argument, and a docstring that describes each under `Args:`."
        ) from None
    bound_arguments = frozenset(function.keywords if isinstance(function, partial) else ())
    return ToolDescription(schema["function"]["name"], schema, bound_arguments)


def tool_method_names(environment: Any) -> list[str]:
    """Return the names of an environment's methods that are tools, in alphabetical order as in TRL.

    They are its public methods except `reset` and `get_reward`. An environment that has `step` has none.
    """
    if has_method(environment, "step"):
        return []
    names = [name for name, _ in inspect.getmembers(type(environment), inspect.isfunction)]
    return [name for name in names if not name.startswith("_") and name not in ("reset", "get_reward")]


def has_method(instance: Any, name: str) -> bool:
    """Return whether an object has a method, without running a property or `__getattr__`."""
    member = inspect.getattr_static(instance, name, None)
    return callable(member) or inspect.isroutine(member)


def _stand_in_function(tool: Any) -> Callable[..., Any]:
    """Return an empty function with the name, docstring and signature of a partial or a callable instance.

    transformers derives schemas only from real functions. The arguments that a partial has bound are left out.
    """
    wrapped = tool.func if isinstance(tool, partial) else tool
    definition = inspect.unwrap(wrapped)
    if not inspect.isroutine(definition):
        definition = type(wrapped).__call__
    signature = inspect.signature(tool)
    bound_arguments = tool.keywords if isinstance(tool, partial) else {}
    parameters = [parameter for name, parameter in signature.parameters.items() if name not in bound_arguments]

    def stand_in() -> None: ...

    # A name or a docstring that was set on the tool object itself comes first.
    wrapped_name = getattr(wrapped, "__name__", type(wrapped).__name__)
    stand_in.__name__ = getattr(tool, "__name__", wrapped_name)
    instance_docstring = getattr(tool, "__dict__", {}).get("__doc__")
    stand_in.__doc__ = instance_docstring or definition.__doc__ or wrapped.__doc__
    stand_in.__annotations__ = typing.get_type_hints(definition)
    stand_in.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    return stand_in
