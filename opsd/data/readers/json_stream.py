"""An incremental JSON reader, so that a large document never needs much more memory than one of its rows."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, TextIO

from opsd.data.readers.spool import TOO_DEEP
from opsd.errors import UserError

_BLOCK = 1 << 16  # characters read at a time
# If the buffer's end cuts a literal or an escape in two, the parser fails within this many characters of that end.
_LONGEST_TOKEN = 16
_SPACE = re.compile(r"[ \t\n\r\ufeff]*")  # concatenated files keep their byte-order marks
_IN_STRING = re.compile(r'(?:[^"\\]++|\\.)*+', re.DOTALL)
_BETWEEN_BRACKETS = re.compile(r'[^"\[\]{}]*+')
# Validates a value and finds its end without building it. An object is reduced to the tuple of its keys.
_SKIMMER = json.JSONDecoder(object_pairs_hook=lambda pairs: tuple(key for key, _ in pairs), parse_int=lambda _: None)


class RawValue(NamedTuple):
    """A JSON value that is still text."""

    line: int  # on which it starts
    text: str | None  # None if it is longer than the stream's limit
    keys: tuple[str, ...] = ()  # if it is an object


class JsonStream:
    """A cursor in a JSON file, which reads one value, array item or object key at a time.

    A value of more than `limit` characters is skipped without being held in memory. Malformed JSON raises a `UserError`
    that gives the line.
    """

    def __init__(self, file: TextIO, path: Path, limit: int) -> None:
        self.line = 1
        self._file = file
        self._path = path
        self._limit = limit
        self._buffer = ""
        self._position = 0  # of the cursor in the buffer

    def peek(self) -> str:
        """Skip whitespace, and return the next character without consuming it, or `""` at the end of the file."""
        self._skip(_SPACE)
        return self._buffer[self._position : self._position + 1]

    def read_value(self) -> RawValue:
        """Consume the next JSON value, and return it. One that is too long is skipped, and has no text."""
        self.peek()
        try:
            return self._read_whole() or self._skip_value()
        except json.JSONDecodeError as error:
            self._advance(error.pos)
            raise self._syntax_error(error.msg) from None

    def read_member(self) -> RawValue:
        """Consume the value that follows an object's key, and return it.

        This is more lenient than `read_value`: an array or object may have a trailing comma, and byte-order marks
        between its entries, just as the enclosing object may. An object reports its keys even if it is too long.
        """
        opening = self.peek()
        if opening not in ("[", "{"):
            return self.read_value()
        try:
            value = self._read_whole()
        except json.JSONDecodeError:
            return self._read_by_entries()
        if value is not None:
            return value
        if opening == "{":
            return self._read_by_entries()
        return self._skip_value()

    def read_items(self) -> Iterator[RawValue]:
        """Consume the array at the cursor lazily, yielding each of its items."""
        return (self.read_value() for _ in self._entries("]"))

    def read_keys(self) -> Iterator[str]:
        """Consume the object at the cursor lazily, yielding each key. The caller must read the value after each."""
        for _ in self._entries("}"):
            quoted_key = self.read_value().text if self.peek() == '"' else None
            if quoted_key is None:
                raise self._syntax_error("Expecting property name enclosed in double quotes")
            self._expect(":")
            yield json.loads(quoted_key)

    def error(self, problem: str) -> UserError:
        """Return a `UserError` that reports `problem` at the cursor's file and line."""
        return UserError(f"{self._path}, line {self.line}: {problem}")

    def _entries(self, closing: str) -> Iterator[None]:
        """Consume the brackets and commas of an array or object, yielding wherever the caller must read an entry.

        A trailing comma is allowed, since scripts that print one row at a time leave one.
        """
        self._advance(self._position + 1)
        while self.peek() != closing:
            yield
            if self.peek() != closing:
                self._expect(",")
        self._advance(self._position + 1)

    def _expect(self, delimiter: str) -> None:
        """Consume `delimiter`, or raise a `UserError` if another character comes next."""
        if self.peek() != delimiter:
            raise self._syntax_error(f"Expecting '{delimiter}' delimiter")
        self._advance(self._position + 1)

    def _read_whole(self) -> RawValue | None:
        """Consume the next value in one piece, or return `None` if it is too long to buffer.

        The cursor does not move in that case, nor if the value is malformed, which raises a `JSONDecodeError`.
        """
        skimmed = self._skim()
        if skimmed is None:
            return None
        content, end = skimmed
        line = self.line
        text = self._buffer[self._position : end]
        keys = content if isinstance(content, tuple) else ()
        self._advance(end)
        return RawValue(line, text if len(text) <= self._limit else None, keys)

    def _read_by_entries(self) -> RawValue:
        """Consume the next array or object one entry at a time, and rebuild its text as strictly valid JSON.

        If it is longer than the limit, the result has no text, but still lists as many keys as fit within the limit.
        """
        line = self.line
        is_object = self.peek() == "{"
        keyed_values: Iterator[tuple[str | None, RawValue]]
        if is_object:
            keyed_values = ((key, self.read_value()) for key in self.read_keys())
        else:
            keyed_values = ((None, value) for value in self.read_items())

        keys: list[str] = []
        keys_length = 0
        entries: list[str] = []
        length = 1  # the opening bracket; each entry adds a comma or the closing one
        for key, value in keyed_values:
            label = "" if key is None else f"{json.dumps(key)}:"
            keys_length += len(label)
            if key is not None and keys_length <= self._limit:
                keys.append(key)
            value_length = self._limit if value.text is None else len(value.text)
            length += len(label) + value_length + 1
            if length <= self._limit:
                entries.append(f"{label}{value.text}")

        if length > self._limit:
            return RawValue(line, None, tuple(keys))
        body = ",".join(entries)
        text = "{" + body + "}" if is_object else "[" + body + "]"
        return RawValue(line, text, tuple(keys))

    def _skim(self) -> tuple[object, int] | None:
        """Fill the buffer until it holds the whole value at the cursor, without consuming that value.

        Returns:
            The value as `_SKIMMER` decodes it, and the position of its end in the buffer. `None` if the value is still
            incomplete after the limit's number of characters.
        """
        while True:
            safe_end = len(self._buffer) - _LONGEST_TOKEN
            buffered = len(self._buffer) - self._position
            try:
                content, end = _SKIMMER.raw_decode(self._buffer, self._position)
            except RecursionError:
                raise self.error(TOO_DEEP) from None
            except json.JSONDecodeError as error:
                may_be_incomplete = error.pos >= safe_end or error.msg.startswith("Unterminated string")
                if not may_be_incomplete:
                    raise
                if buffered > self._limit:
                    return None
                # Double the buffer, up to just past the limit, so that a long value is parsed only a few times.
                if not self._read_more(min(buffered, self._limit + 1 - buffered)):
                    raise
            else:
                # A number at the buffer's end may continue in the next block.
                if end < safe_end or buffered > self._limit or not self._read_more():
                    return content, end

    def _skip_value(self) -> RawValue:
        """Skip a string, array or object by matching its quotes and brackets, and return a value without text."""
        line = self.line
        depth = 0
        while True:
            character = self.peek()
            if not character:
                raise self._syntax_error("the file ends inside a row")
            self._advance(self._position + 1)
            if character == '"':
                self._skip(_IN_STRING)
                self._expect('"')
            elif character in "[{":
                depth += 1
            else:
                depth -= 1
            if depth <= 0:
                return RawValue(line, None)
            self._skip(_BETWEEN_BRACKETS)

    def _skip(self, pattern: re.Pattern[str]) -> None:
        """Move the cursor past the run of text that `pattern` matches, even if it spans several blocks."""
        while match := pattern.match(self._buffer, self._position):
            self._advance(match.end())
            # One character may be left over: a backslash whose escape ends in the next block.
            if match.end() < len(self._buffer) - 1 or not self._read_more():
                return

    def _read_more(self, size: int = 0) -> bool:
        """Read a block, or `size` characters if more, into the buffer. Return `False` at the end of the file.

        The text before the cursor is dropped.
        """
        block = self._file.read(max(size, _BLOCK))
        if block:
            self._buffer = self._buffer[self._position :] + block
            self._position = 0
        return bool(block)

    def _advance(self, position: int) -> None:
        """Move the cursor to `position` in the buffer, counting the lines that it passes."""
        self.line += self._buffer.count("\n", self._position, position)
        self._position = position

    def _syntax_error(self, cause: str) -> UserError:
        """Return a `UserError` that reports invalid JSON at the cursor."""
        return self.error(f"not valid JSON ({cause})")
