"""Reads JSON a value at a time, so that memory never holds much more than one row."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, TextIO

from opsd.data.readers.spool import TOO_DEEP
from opsd.errors import UserError

_BLOCK = 1 << 16
_LONGEST_TOKEN = 16  # a literal or an escape that the buffer's end cuts in two fails within this many characters of it
_SPACE = re.compile(r"[ \t\n\r\ufeff]*")  # files that were joined keep their byte-order marks
_IN_STRING = re.compile(r'(?:[^"\\]++|\\.)*+', re.DOTALL)
_BETWEEN_BRACKETS = re.compile(r'[^"\[\]{}]*+')
# Of an object it keeps only the keys, as a tuple.
_SKIMMER = json.JSONDecoder(object_pairs_hook=lambda pairs: tuple(key for key, _ in pairs), parse_int=lambda _: None)


class Value(NamedTuple):
    line: int
    text: str | None  # None if it is past the limit
    keys: tuple[str, ...] = ()  # if it is an object


class JsonStream:
    def __init__(self, file: TextIO, path: Path, limit: int) -> None:
        """`limit` is the most characters of a value that is read whole."""
        self.line = 1
        self._file = file
        self._path = path
        self._limit = limit
        self._buffer = ""
        self._position = 0

    def peek(self) -> str:
        """Skip white space, and return the next character. It is empty at the end of the file."""
        self._skip(_SPACE)
        return self._buffer[self._position : self._position + 1]

    def value(self) -> Value:
        """Read the next value whole, or pass over it if it is too long."""
        self.peek()
        try:
            return self._read_whole() or self._pass_over()
        except json.JSONDecodeError as error:
            self._advance(error.pos)
            raise self._invalid(error.msg) from None

    def member(self) -> Value:
        """Read the value that follows a key.

        An array or an object there is forgiven what the object around it is: a last comma, and byte-order marks between
        its entries. An object shows its keys even if it is too long.
        """
        opening = self.peek()
        if opening not in ("[", "{"):
            return self.value()
        try:
            whole = self._read_whole()
        except json.JSONDecodeError:
            return self._read_by_entries()
        if whole is not None:
            return whole
        if opening == "{":
            return self._read_by_entries()
        return self._pass_over()

    def items(self) -> Iterator[Value]:
        """Read the array that comes next."""
        return (self.value() for _ in self._entries("]"))

    def keys(self) -> Iterator[str]:
        """Read the keys of the object that comes next. The caller reads the value after each."""
        for _ in self._entries("}"):
            key = self.value().text if self.peek() == '"' else None
            if key is None:
                raise self._invalid("Expecting property name enclosed in double quotes")
            self._expect(":")
            yield json.loads(key)

    def error(self, problem: str) -> UserError:
        return UserError(f"{self._path}, line {self.line}: {problem}")

    def _entries(self, closing: str) -> Iterator[None]:
        """Stop before each entry. A last comma is allowed, since scripts that print a row at a time leave one."""
        self._advance(self._position + 1)
        while self.peek() != closing:
            yield
            if self.peek() != closing:
                self._expect(",")
        self._advance(self._position + 1)

    def _expect(self, delimiter: str) -> None:
        if self.peek() != delimiter:
            raise self._invalid(f"Expecting '{delimiter}' delimiter")
        self._advance(self._position + 1)

    def _read_whole(self) -> Value | None:
        """Read the next value in one piece. The stream stays in front of one that is malformed or too long."""
        decoded = self._decode()
        if decoded is None:
            return None
        content, end = decoded
        line = self.line
        text = self._buffer[self._position : end]
        keys = content if isinstance(content, tuple) else ()
        self._advance(end)
        return Value(line, text if len(text) <= self._limit else None, keys)

    def _read_by_entries(self) -> Value:
        """Read the next array or object one entry at a time, and join the entries anew as valid JSON."""
        line = self.line
        is_object = self.peek() == "{"
        named_values: Iterator[tuple[str | None, Value]]
        if is_object:
            named_values = ((key, self.value()) for key in self.keys())
        else:
            named_values = ((None, value) for value in self.items())

        keys: list[str] = []
        keys_length = 0
        entries: list[str] = []
        length = 1  # the opening bracket; each entry adds a comma or the closing one
        for key, value in named_values:
            label = "" if key is None else f"{json.dumps(key)}:"
            keys_length += len(label)
            if key is not None and keys_length <= self._limit:
                keys.append(key)
            value_length = self._limit if value.text is None else len(value.text)
            length += len(label) + value_length + 1
            if length <= self._limit:
                entries.append(f"{label}{value.text}")

        if length > self._limit:
            return Value(line, None, tuple(keys))
        joined = ",".join(entries)
        return Value(line, f"{{{joined}}}" if is_object else f"[{joined}]", tuple(keys))

    def _decode(self) -> tuple[object, int] | None:
        """Return the next value and its end, reading on until the buffer holds it. None once that is past the limit."""
        while True:
            safe_end = len(self._buffer) - _LONGEST_TOKEN
            held = len(self._buffer) - self._position
            try:
                content, end = _SKIMMER.raw_decode(self._buffer, self._position)
            except RecursionError:
                raise self.error(TOO_DEEP) from None
            except json.JSONDecodeError as error:
                may_go_on = error.pos >= safe_end or error.msg.startswith("Unterminated string")
                if may_go_on and held > self._limit:
                    return None
                if not may_go_on or not self._read_more(min(held, self._limit + 1 - held)):
                    raise
            else:
                # A number may go on past the buffer's end.
                if end < safe_end or held > self._limit or not self._read_more():
                    return content, end

    def _pass_over(self) -> Value:
        """Pass over a string, an array or an object by its quotes and brackets alone."""
        line = self.line
        depth = 0
        while True:
            mark = self.peek()
            if not mark:
                raise self._invalid("the file ends inside a row")
            self._advance(self._position + 1)
            if mark == '"':
                self._skip(_IN_STRING)
                self._expect('"')
            else:
                depth += 1 if mark in "[{" else -1
            if depth <= 0:
                return Value(line, None)
            self._skip(_BETWEEN_BRACKETS)

    def _skip(self, pattern: re.Pattern[str]) -> None:
        """Pass over all that `pattern` matches, however many blocks it fills."""
        while match := pattern.match(self._buffer, self._position):
            self._advance(match.end())
            # One character may be left over: a backslash whose escape ends in the next block.
            if match.end() < len(self._buffer) - 1 or not self._read_more():
                return

    def _read_more(self, size: int = 0) -> bool:
        block = self._file.read(max(size, _BLOCK))
        if block:
            self._buffer = self._buffer[self._position :] + block
            self._position = 0
        return bool(block)

    def _advance(self, position: int) -> None:
        self.line += self._buffer.count("\n", self._position, position)
        self._position = position

    def _invalid(self, cause: str) -> UserError:
        return self.error(f"not valid JSON ({cause})")
