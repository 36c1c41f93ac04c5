"""Lets Python objects stand in the settings. Each gets a name, so that the settings stay plain data."""

import re
from collections.abc import Mapping, Sequence
from itertools import count
from os import PathLike, fspath
from typing import Any

from pydantic import BaseModel

from opsd.plugins import name_of

_PLUGINS = re.compile(
    r"loss\.(routing|token_weights|objectives)\b|teachers?\.(.*\.)?context\b|callbacks\b|reward\.(functions|cases)\b"
    r"|data\.answer_match\b"
)
_DATASETS = re.compile(r"data\.(train|eval)\b")
_PLAIN = (str, bytes, int, float, type(None))


def with_names(given: Any, objects: dict[str, Any], key: str = "") -> Any:
    """A copy of nested settings with names in place of functions, callbacks and datasets, which go into `objects`."""
    if isinstance(given, PathLike):
        return fspath(given)
    if isinstance(given, (*_PLAIN, BaseModel)) or key.endswith(".arguments"):
        return given
    if isinstance(given, Mapping) and not _is_dataset(given):
        named = {with_names(name, objects, key): value for name, value in given.items()}
        return {name: with_names(value, objects, f"{key}.{name}".lstrip(".")) for name, value in named.items()}
    if isinstance(given, Sequence):
        return [with_names(each, objects, key) for each in given]
    if _PLUGINS.match(key) and not hasattr(given, "__float__"):
        return _register(given, name_of(given), objects)
    if (found := _DATASETS.match(key)) and _is_dataset(given):
        return _register(given, f"{found[1]}_dataset", objects)
    return given


def _is_dataset(given: Any) -> bool:
    """Told without importing `datasets`, which is slow."""
    return any(kind.__module__.startswith("datasets.") for kind in type(given).__mro__)


def _register(given: Any, name: str, objects: dict[str, Any]) -> str:
    names = (name if number == 1 else f"{name}_{number}" for number in count(1))
    return next(each for each in names if objects.setdefault(each, given) is given)
