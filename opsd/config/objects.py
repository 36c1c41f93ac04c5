"""Support for Python objects in the settings. Each is replaced by a name, so that the settings stay plain data."""

import re
from collections.abc import Mapping, Sequence
from os import PathLike, fspath
from typing import Any

from pydantic import BaseModel

from opsd.config.data import SourceSettings
from opsd.errors import nearest
from opsd.plugins import name_of

# These match the dotted keys that accept a plug-in, a `datasets` object, and a list of rows.
_PLUGIN_KEY = re.compile(
    r"loss\.(routing|token_weights|objectives)\b|teachers?\.(.*\.)?context\b|callbacks\b|reward\.(functions|cases)\b"
    r"|data\.answer_match\b|rollout\.(tools|environment)\b"
)
_DATASET_KEY = re.compile(r"(?:data|eval)\.(train|eval|retain)\b")
_ROW_LIST_KEY = re.compile(r"(?:data|eval)\.(train|eval|retain)(\.path)?")

_SCALAR_TYPES = (str, bytes, int, float, type(None))


def replace_objects_with_names(value: Any, objects: dict[str, Any], key: str = "") -> Any:
    """Return a copy of nested settings in which plug-in objects, datasets and lists of rows are replaced by names.

    Args:
        value: The settings, or a part of them. Paths in it become strings.
        objects: Receives each replaced object under its name.
        key: The dotted key of `value`, which decides what kind of object it may be.
    """
    if isinstance(value, PathLike):
        return fspath(value)
    if isinstance(value, (*_SCALAR_TYPES, BaseModel)) or key.endswith(".arguments"):
        return value

    if isinstance(value, Mapping) and not _is_dataset(value):
        # A key can be an object too, as in `routing={my_loss: 0.5}`.
        children = {replace_objects_with_names(name, objects, key): child for name, child in value.items()}
        replaced = {}
        for name, child in children.items():
            child_key = f"{key}.{name}".lstrip(".")
            replaced[name] = replace_objects_with_names(child, objects, child_key)
        return replaced

    if isinstance(value, Sequence):
        match = _ROW_LIST_KEY.fullmatch(key)
        if match and _are_rows(value, is_path=bool(match[2])):
            return _register(value, f"{match[1]}_dataset", objects)
        return [replace_objects_with_names(item, objects, key) for item in value]

    is_number = hasattr(value, "__float__")  # such as a NumPy scalar given as a weight
    if _PLUGIN_KEY.match(key) and not is_number:
        return _register(value, name_of(value), objects)
    match = _DATASET_KEY.match(key)
    if match and _is_dataset(value):
        return _register(value, f"{match[1]}_dataset", objects)
    return value


def _are_rows(items: Sequence[Any], is_path: bool) -> bool:
    """Return whether a list given as data is a list of rows, as opposed to a list of sources.

    `is_path` says that the list is the value of a source's `path`, where it cannot be a list of sources.
    """
    mappings = [item for item in items if isinstance(item, Mapping) and not _is_dataset(item)]
    if not mappings:
        return False
    if is_path:
        return True
    if any(isinstance(item, str | PathLike | list | tuple | SourceSettings) or _is_dataset(item) for item in items):
        return False
    key_sets = {frozenset(mapping) for mapping in mappings}
    return not any(_are_source_keys(keys) for keys in key_sets)


def _are_source_keys(keys: frozenset[Any]) -> bool:
    """Return whether there are keys, and every one is a setting of a data source or a misspelling of one.

    All must match, since a row may have a `path` column too, but then has a question beside it.
    """
    return bool(keys) and all(nearest(str(key), SourceSettings.model_fields) for key in keys)


def _is_dataset(value: Any) -> bool:
    """Return whether `value` is an object of the `datasets` library, without importing it, which is slow."""
    return any(base.__module__.startswith("datasets.") for base in type(value).__mro__)


def _register(value: Any, name: str, objects: dict[str, Any]) -> str:
    """Store `value` in `objects`, and return its key: `name`, or `name_2` and so on if another object has that."""
    unique_name = name
    number = 1
    while objects.setdefault(unique_name, value) is not value:
        number += 1
        unique_name = f"{name}_{number}"
    return unique_name
