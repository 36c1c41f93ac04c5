"""Arguments that name an environment variable, so that a key never has to stand in the settings."""

import os
from collections.abc import Mapping
from typing import Any

from opsd.errors import UserError

FROM_ENV = "from_env"


def names_variable(value: Any) -> bool:
    """Return whether `value` is `{from_env: NAME}`."""
    return isinstance(value, dict) and value.keys() == {FROM_ENV}


def with_variables(arguments: Mapping[str, Any], setting: str, plugin: str) -> dict[str, Any]:
    """Return a plug-in's arguments with the variable's text in place of each `{from_env: NAME}`, at any depth."""
    return {name: _resolve(value, f"{setting}: the argument {name} of {plugin}") for name, value in arguments.items()}


def _resolve(value: Any, place: str) -> Any:
    if names_variable(value):
        return _read(value[FROM_ENV], place)
    if not _holds_variable(value):
        return value  # not a copy, since a caller may have given an object of its own
    if isinstance(value, dict):
        return {name: _resolve(item, place) for name, item in value.items()}
    return [_resolve(item, place) for item in value]


def _holds_variable(value: Any) -> bool:
    if isinstance(value, dict):
        return names_variable(value) or any(map(_holds_variable, value.values()))
    return isinstance(value, list | tuple) and any(map(_holds_variable, value))


def _read(variable: Any, place: str) -> str:
    if not (isinstance(variable, str) and variable.isidentifier()):
        # It is not quoted, because a shell may have put the key itself here.
        raise UserError(f"{place} should give {FROM_ENV} the name of an environment variable, such as JUDGE_API_KEY.")
    text = os.environ.get(variable)
    if not text:
        state = "not set" if text is None else "empty"
        raise UserError(f"{place} is read from the environment variable {variable}, which is {state}.")
    return text
