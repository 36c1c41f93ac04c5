"""Plug-in arguments that come from environment variables, which keep API keys out of the settings."""

import os
from collections.abc import Mapping
from typing import Any

from opsd.errors import UserError

FROM_ENV = "from_env"


def is_env_reference(value: Any) -> bool:
    """Return whether `value` is `{from_env: NAME}`."""
    return isinstance(value, dict) and value.keys() == {FROM_ENV}


def resolve_env_references(arguments: Mapping[str, Any], setting: str, plugin: str) -> dict[str, Any]:
    """Return a plug-in's arguments with each `{from_env: NAME}`, at any depth, replaced by that variable's value.

    `setting` and `plugin` name the plug-in in error messages.
    """
    return {name: _resolve(value, f"{setting}: the argument {name} of {plugin}") for name, value in arguments.items()}


def _resolve(value: Any, place: str) -> Any:
    """Replace each `{from_env: NAME}` in `value` by that variable's value. `place` starts any error message."""
    if is_env_reference(value):
        return _read_variable(value[FROM_ENV], place)
    if not _contains_variable(value):
        return value  # not a copy, since the plug-in must receive the very object that the caller passed
    if isinstance(value, dict):
        return {name: _resolve(item, place) for name, item in value.items()}
    return [_resolve(item, place) for item in value]


def _contains_variable(value: Any) -> bool:
    """Return whether `value` is a `{from_env: NAME}`, or has one nested in it."""
    if isinstance(value, dict):
        return is_env_reference(value) or any(_contains_variable(item) for item in value.values())
    return isinstance(value, list | tuple) and any(_contains_variable(item) for item in value)


def _read_variable(variable: Any, place: str) -> str:
    """Return the value of an environment variable, or raise a `UserError` if it is misnamed, unset or empty."""
    if not (isinstance(variable, str) and variable.isidentifier()):
        # The message omits the value, because a shell may have expanded it into the secret itself.
        raise UserError(f"{place} should give {FROM_ENV} the name of an environment variable, such as JUDGE_API_KEY.")
    text = os.environ.get(variable)
    if not text:
        state = "not set" if text is None else "empty"
        raise UserError(f"{place} is read from the environment variable {variable}, which is {state}.")
    return text
