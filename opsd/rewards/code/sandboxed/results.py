"""Comparison of what a function returned with the JSON value that a test expects."""

import json
import math
from typing import Any

_ROUNDING = 1e-9  # more than another order of the same operations changes, and less than a wrong formula does


def same_result(result: Any, expected: Any, tolerant: bool) -> bool:
    """Return whether a result equals the expected value, ignoring differences that JSON cannot express.

    A tuple therefore equals a list, and the key 1 equals the key "1". With `tolerant`, floats may differ by rounding
    error.
    """
    if type(result).__module__ == "numpy":
        result = result.tolist()
    if isinstance(expected, list | tuple):
        if not isinstance(result, list | tuple) or len(result) != len(expected):
            return False
        return all(
            same_result(item, expected_item, tolerant) for item, expected_item in zip(result, expected, strict=True)
        )
    if isinstance(expected, dict):
        if not isinstance(result, dict) or len(result) != len(expected):
            return False
        return _same_members(_with_text_keys(result), _with_text_keys(expected), tolerant)
    if tolerant and isinstance(expected, float) and isinstance(result, float):
        return math.isclose(result, expected, rel_tol=_ROUNDING)
    return bool(result == expected)


def _same_members(result: dict[Any, Any], expected: dict[Any, Any], tolerant: bool) -> bool:
    """Return whether `result` has each key of `expected`, with a value that matches under `same_result`."""
    return all(
        key in result and same_result(result[key], expected_item, tolerant) for key, expected_item in expected.items()
    )


def _with_text_keys(mapping: dict[Any, Any]) -> dict[Any, Any]:
    """Return a mapping with its number, boolean and None keys converted to strings, as JSON would write them."""
    converted = {}
    for key, value in mapping.items():
        text_key = json.dumps(key) if isinstance(key, int | float | None) else key
        converted[text_key] = value
    return converted
