"""Lets Python objects stand in the settings. Each gets a name, so that the settings stay plain data."""

import re
from collections.abc import Mapping, Sequence
from itertools import count
from os import PathLike, fspath
from typing import Any

from pydantic import BaseModel

from opsd.config.data import SourceSettings
from opsd.errors import nearest
from opsd.plugins import name_of

_PLUGINS = re.compile(
    r"loss\.(routing|token_weights|objectives)\b|teachers?\.(.*\.)?context\b|callbacks\b|reward\.(functions|cases)\b"
    r"|data\.answer_match\b|rollout\.(tools|environment)\b"
)
_DATASETS = re.compile(r"(?:data|eval)\.(train|eval|retain)\b")
_ROW_LISTS = re.compile(r"(?:data|eval)\.(train|eval|retain)(\.path)?")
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
        if (found := _ROW_LISTS.fullmatch(key)) and _are_rows(given, is_path=bool(found[2])):
            return _register(given, f"{found[1]}_dataset", objects)
        return [with_names(each, objects, key) for each in given]
    if _PLUGINS.match(key) and not hasattr(given, "__float__"):
        return _register(given, name_of(given), objects)
    if (found := _DATASETS.match(key)) and _is_dataset(given):
        return _register(given, f"{found[1]}_dataset", objects)
    return given


def _are_rows(items: Sequence[Any], is_path: bool) -> bool:
    """Tell a list of rows from a list of sources. Under a source's `path`, a list can only be rows."""
    mappings = [item for item in items if isinstance(item, Mapping) and not _is_dataset(item)]
    if not mappings or is_path:
        return bool(mappings)
    if any(isinstance(item, str | PathLike | list | tuple | SourceSettings) or _is_dataset(item) for item in items):
        return False
    return not any(map(_are_source_keys, {frozenset(mapping) for mapping in mappings}))


def _are_source_keys(keys: frozenset[Any]) -> bool:
    """Return whether each key is a source's, or a slip for one. A row may have a `path`, but has a question too."""
    return bool(keys) and all(nearest(str(key), SourceSettings.model_fields) for key in keys)


def _is_dataset(given: Any) -> bool:
    """Told without importing `datasets`, which is slow."""
    return any(kind.__module__.startswith("datasets.") for kind in type(given).__mro__)


def _register(given: Any, name: str, objects: dict[str, Any]) -> str:
    names = (name if number == 1 else f"{name}_{number}" for number in count(1))
    return next(each for each in names if objects.setdefault(each, given) is given)
