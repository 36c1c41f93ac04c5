"""Decoding of tests that a data file stores as text: JSON, Python literals, and LiveCodeBench's pickles."""

import ast
import base64
import json
import pickletools
import re
import zlib
from decimal import Decimal
from typing import Any

from opsd.errors import UserError
from opsd.rewards.code.syntax import NOT_PYTHON, without_warnings

MAX_UNPACKED_BYTES = 1_000_000_000
_MAX_LITERAL_CHARACTERS = 5_000_000  # Python's parser needs up to a hundred times a text's size
# A Python string literal in single or double quotes, such as `'it\'s'`.
_STRING = re.compile(r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\"""")
_SPACE = re.compile(r"\s*")
# The pickle opcodes that carry no data.
_FRAMING = {"PROTO", "FRAME", "MEMOIZE", "PUT", "BINPUT", "STOP"}


def _parse_integer(digits: str) -> int:
    """Parse an integer of any length. APPS has some with more digits than `int` accepts from text."""
    return int(digits) if len(digits) < 600 else int(Decimal(digits))


_JSON = json.JSONDecoder(parse_int=_parse_integer)


def decoded(cell: Any) -> Any:
    """Decode a text that holds a list or a mapping, as JSON or as a Python literal, and return others unchanged.

    JSON that was encoded several times is decoded as often. A text that opens with a bracket and is invalid raises a
    `UserError`.
    """
    if not isinstance(cell, str):
        return cell
    text = cell.strip()
    if not text.startswith(("[", "{", '"')):
        return cell
    try:
        return decoded(_JSON.decode(text))
    except (ValueError, RecursionError) as error:
        if text.startswith('"'):  # a script that opens with a docstring
            return cell
        return _parse_literal(text, json_error=error)


def json_values(text: str) -> list[Any]:
    """Parse the JSON values that follow each other in a text, separated by white space, or raise a `UserError`."""
    values = []
    text = text.strip()
    position = 0
    while position < len(text):
        try:
            value, position = _JSON.raw_decode(text, position)
        except (ValueError, RecursionError) as error:
            raise UserError(f"{text!r:.60} is not JSON ({error})") from None
        values.append(value)
        space = _SPACE.match(text, position)
        assert space
        position = space.end()
    return values


def unpacked(cell: Any) -> Any:
    """Decode a cell of LiveCodeBench's tests, which is JSON, or JSON in a compressed pickle in base64.

    The pickle is never loaded. One that is too large, or holds anything but a single string, raises a `UserError`.
    """
    if not isinstance(cell, str) or cell.lstrip().startswith("["):
        return decoded(cell)
    try:
        decompressor = zlib.decompressobj()
        content = decompressor.decompress(base64.b64decode(cell), MAX_UNPACKED_BYTES)
        if decompressor.unconsumed_tail:
            raise UserError(f"it unpacks to more than the limit of {MAX_UNPACKED_BYTES:,} bytes")
        # Unpickling could run any code, so the pickle is only disassembled.
        operations = (
            (opcode, argument) for opcode, argument, _ in pickletools.genops(content) if opcode.name not in _FRAMING
        )
        first_opcode, text = next(operations)
        if "UNICODE" not in first_opcode.name or next(operations, None):
            raise UserError("its pickle holds something other than one text, and is not loaded")
    except (ValueError, zlib.error, StopIteration) as error:
        raise UserError(f"it is neither JSON nor a compressed pickle in base64 ({error})") from None
    return decoded(text)


def _parse_literal(text: str, json_error: Exception) -> Any:
    """Parse a list or a mapping as Python prints it, or a list of strings as NumPy prints it, without commas.

    This is the fallback for a text that is not JSON. If it fails too, the `UserError` quotes `json_error`.
    """
    if len(text) <= _MAX_LITERAL_CHARACTERS:
        outside_strings = "".join(_STRING.sub("", text).split())
        if outside_strings == "[]":  # NumPy's `['a' 'b']`, which Python would read as `['ab']`
            items = ", ".join(_STRING.findall(text))
            text = f"[{items}]"
        try:
            with without_warnings():
                return ast.literal_eval(text)
        except (*NOT_PYTHON, TypeError):
            pass
    raise UserError(f"it is not valid JSON ({json_error})")
