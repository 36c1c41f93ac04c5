"""Lookups in the mappings of a chat, whose keys each API spells in its own way."""

from collections.abc import Mapping
from typing import Any

from opsd.data.names import plain_name


def with_plain_keys(mapping: Mapping[Any, Any]) -> dict[str, Any]:
    """Return a copy of `mapping` with its keys in snake case, and without the entries that are `None`."""
    return {plain_name(str(key)): value for key, value in mapping.items() if value is not None}


def first_value(mapping: Mapping[str, Any], *keys: str) -> Any:
    """Return the value of the first of `keys` that is in `mapping`, preferring one that is not `""` or `[]`.

    The result is `None` if the mapping has none of the keys.
    """
    values = [mapping[key] for key in keys if key in mapping]
    for value in values:
        if value not in ("", []):
            return value
    return values[0] if values else None
