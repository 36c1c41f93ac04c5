"""Random access to the rows of text files and workbooks.

Each row is copied as JSON into a temporary file, the spool, so that memory holds only its line number and its offset.
"""

import json
import os
import tempfile
import weakref
from array import array
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from opsd.data.limits import MAX_NESTING, MAX_ROW_CHARACTERS
from opsd.errors import UserError

NumberedRow = tuple[int, str | UserError]  # a row's first line, and its JSON text or what is wrong with it

TOO_LONG = f"the row is longer than the limit of {MAX_ROW_CHARACTERS:,} characters"
TOO_DEEP = f"the row is nested deeper than the limit of {MAX_NESTING} levels"

_ERROR_MARK = b"\0"  # begins an error message that is stored in place of a row. No JSON begins with it.
_NOT_UNICODE = b"not UTF-8 text; save the file as UTF-8, or give its `encoding`, such as cp1252"


@contextmanager
def explain_copy_errors(path: Path) -> Iterator[None]:
    """Turn an `OSError` from copying `path` to the temporary folder into a `UserError` that suggests `TMPDIR`."""
    try:
        yield
    except OSError as error:
        raise UserError(
            f"Cannot copy {path} to the temporary folder: {error.strerror}. Set TMPDIR to another."
        ) from None


class Spool:
    """An append-only temporary file for the rows of the source at `path`.

    All of the source's files share it, since they may be more than a process can keep open.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self.size = 0
        with explain_copy_errors(path):
            self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def append(self, content: bytes) -> None:
        """Write all of `content` to the end of the file."""
        self.size += len(content)
        with explain_copy_errors(self._path):
            while content:  # a write to a nearly full disk can be partial
                bytes_written = self._file.write(content)
                content = content[bytes_written:]

    def read(self, start: int, end: int) -> bytes:
        """Return the bytes from offset `start` up to `end`. Several threads can call this at once."""
        return os.pread(self._file.fileno(), end - start, start)


class SpooledRows:
    """The rows of one text file or workbook, as a `DataFile`.

    The constructor copies all of `rows` into `spool`. A row's JSON is parsed, and its error raised, only when the row
    is accessed. `unit` is the word for a row's position in messages: "line", or "row" in a workbook.
    """

    is_columnar = False

    def __init__(
        self,
        path: Path,
        rows: Iterable[NumberedRow],
        spool: Spool,
        is_table: bool,
        unit: str = "line",
        has_semicolons: bool = False,
    ) -> None:
        self.folder = path.parent.resolve()
        self.is_table = is_table
        self.has_semicolons = has_semicolons
        self._path = path
        self._spool = spool
        self._unit = unit
        self._lines = array("q")  # each row's line number in the file
        self._offsets = array("q", [spool.size])  # row i lies between offsets i and i + 1 of the spool
        for line, row in rows:
            self._append(line, row)

    def __len__(self) -> int:
        return len(self._lines)

    def __getitem__(self, index: int) -> dict[str, Any]:
        """Read and parse a row, or raise a `UserError` if it is malformed."""
        content = self._spool.read(self._offsets[index], self._offsets[index + 1])
        if content.startswith(_ERROR_MARK):
            raise UserError(content[1:].decode(errors="replace"))
        return _parse_row(content.decode())

    def origin(self, index: int) -> str:
        """Return a row's file and line for error messages, and also its number if other rows share that line."""
        line = self._lines[index]
        origin = f"{self._path}, {self._unit} {line}"
        neighbouring_lines = self._lines[max(0, index - 1) : index + 2]
        if neighbouring_lines.count(line) > 1:
            origin += f", row {index + 1}"
        return origin

    def _append(self, line: int, row: str | UserError) -> None:
        """Store a row's JSON text in the spool, or else the error to raise when the row is accessed."""
        if isinstance(row, str):
            try:
                content = row.encode()
            except UnicodeEncodeError:
                content = _ERROR_MARK + _NOT_UNICODE
        else:
            content = _ERROR_MARK + str(row).encode(errors="replace")
        self._spool.append(content)
        self._offsets.append(self._spool.size)
        self._lines.append(line)


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Build a dictionary from a JSON object's pairs, or raise a `UserError` if a key occurs twice."""
    mapping = dict(pairs)
    if len(mapping) < len(pairs):
        seen: set[str] = set()
        for key, _ in pairs:
            if key in seen:
                raise UserError(f"`{key}` is given twice")
            seen.add(key)
    return mapping


# NaN and Infinity become None, since NaN is how pandas writes an empty cell.
_DECODER = json.JSONDecoder(object_pairs_hook=_unique_keys, parse_constant=lambda _: None)


def _parse_row(text: str) -> dict[str, Any]:
    """Parse a row's JSON text, or raise a `UserError` unless it is a valid object within the nesting limit."""
    try:
        row = _DECODER.decode(text)
        # Both checks are slow, so a cheap test of the text comes before each.
        could_be_too_deep = text.count("{") + text.count("[") > MAX_NESTING
        if could_be_too_deep and _is_nested_too_deeply(row):
            raise UserError(TOO_DEEP)
        if "\\ud" in text or "\\uD" in text:
            json.dumps(row, ensure_ascii=False).encode()  # fails on an unpaired surrogate
    except RecursionError:
        raise UserError(TOO_DEEP) from None
    except UnicodeEncodeError as error:
        raise UserError(f"{error.object[error.start]!a} is half of a character, such as an emoji cut in two") from None
    except json.JSONDecodeError as error:
        raise UserError(f"not valid JSON ({error.msg}, column {error.colno}); each line holds one object") from None
    except ValueError:
        raise UserError("a number has too many digits") from None
    if not isinstance(row, dict):
        raise UserError(f"each row should be one JSON object, not a {type(row).__name__}")
    return row


def _is_nested_too_deeply(value: Any) -> bool:
    """Return whether a dictionary or list has more than `MAX_NESTING` levels, checking one level at a time."""
    containers = [value]
    for _ in range(MAX_NESTING):
        nested_containers = []
        for container in containers:
            children = container.values() if isinstance(container, dict) else container
            nested_containers += [child for child in children if isinstance(child, dict | list)]
        containers = nested_containers
    return bool(containers)
