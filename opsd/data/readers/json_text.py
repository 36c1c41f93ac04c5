"""Finds the rows of JSONL, or of a JSON document that lists them or keys them by id."""

import json
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import TextIO

from opsd.data.limits import MAX_ROW_CHARACTERS
from opsd.data.names import plain_name
from opsd.data.readers.json_stream import JsonStream, Value
from opsd.data.readers.spool import TOO_LONG, NumberedRow
from opsd.errors import UserError

_ROW_LISTS = ("data", "rows", "records", "examples", "samples", "items", "questions", "annotations")


def json_rows(file: TextIO, path: Path, prompt_keys: Collection[str]) -> Iterator[NumberedRow]:
    is_document = _is_document(file, prompt_keys)
    file.seek(0)
    return _documents(JsonStream(file, path, MAX_ROW_CHARACTERS), prompt_keys) if is_document else _lines(file)


def _is_document(file: TextIO, prompt_keys: Collection[str]) -> bool:
    """JSONL is read by lines, so that a broken row spoils no other."""
    lines = _lines(file)
    first = next(lines, (0, ""))[1]
    if isinstance(first, UserError) or first.startswith("["):
        return True
    try:
        row = json.loads(first)
    except (ValueError, RecursionError):
        second = str(next(lines, (0, ""))[1])
        next_line_is_a_row = second.startswith("{") and second.endswith("}")
        return first.startswith("{") and (first.endswith("[") or not next_line_is_a_row)
    members = {plain_name(key): value for key, value in row.items()} if isinstance(row, dict) else {}
    inner = map(plain_name, value) if isinstance(value := next(iter(members.values()), None), dict) else ()
    by_id = any(key in prompt_keys for key in inner) and next(lines, None) is None
    return members.keys().isdisjoint(prompt_keys) and (by_id or not members.keys().isdisjoint(_ROW_LISTS))


def _lines(file: TextIO) -> Iterator[NumberedRow]:
    number = 0
    while line := file.readline(MAX_ROW_CHARACTERS + 1):
        number += 1
        if len(line) > MAX_ROW_CHARACTERS and not line.endswith("\n"):
            yield number, UserError(TOO_LONG)
            while line and not line.endswith("\n"):
                line = file.readline(MAX_ROW_CHARACTERS)
        elif row := line.lstrip().removeprefix("\ufeff").strip():  # files that were joined keep their byte-order marks
            yield number, row


def _documents(stream: JsonStream, prompt_keys: Collection[str]) -> Iterator[NumberedRow]:
    """Read the rows of every document in the file. Several may follow each other, as `jq` prints them."""
    while opening := stream.peek():
        if opening == "{":
            yield from _object_rows(stream, prompt_keys)
        elif opening == "[":
            yield from map(_as_row, stream.items())
        else:
            yield _as_row(stream.value())


def _object_rows(stream: JsonStream, prompt_keys: Collection[str]) -> Iterator[NumberedRow]:
    """Read an object that holds a list of rows, or maps ids to rows, or is itself a row."""
    line = stream.line
    keys = stream.keys()
    members: list[str] = []
    length = 0
    has_prompt = False
    has_long_member = False
    for number, key in enumerate(keys):
        if not has_prompt and _opens_rows(key, stream):
            yield from map(_as_row, stream.items())
            _refuse_rivals(key, keys, stream, prompt_keys)
            return
        has_prompt |= plain_name(key) in prompt_keys
        value = stream.member()
        if number == 0 and not has_prompt and any(plain_name(inner) in prompt_keys for inner in value.keys):
            yield _with_id(key, value)
            yield from (_with_id(later, stream.member()) for later in keys)
            return
        if value.text is None:
            has_long_member = True
        elif length <= MAX_ROW_CHARACTERS:
            members.append(f"{json.dumps(key)}:{value.text}")
            length += len(members[-1]) + 1
    if has_long_member or length >= MAX_ROW_CHARACTERS:
        yield line, UserError(TOO_LONG)
    else:
        yield line, f"{{{','.join(members)}}}"


def _opens_rows(key: str, stream: JsonStream) -> bool:
    return stream.peek() == "[" and plain_name(key) in _ROW_LISTS


def _refuse_rivals(chosen: str, later_keys: Iterator[str], stream: JsonStream, prompt_keys: Collection[str]) -> None:
    """Read the rest of an object whose rows were under `chosen`."""
    for key in later_keys:
        if _opens_rows(key, stream) or plain_name(key) in prompt_keys:
            raise stream.error(f"it is unclear whether the rows are under `{chosen}`, since `{key}` follows")
        stream.member()


def _with_id(key: str, value: Value) -> NumberedRow:
    if value.text and value.keys and "id" not in map(plain_name, value.keys):
        return value.line, f'{{"id":{json.dumps(key)},{value.text[1:]}'
    return _as_row(value)


def _as_row(value: Value) -> NumberedRow:
    return value.line, value.text or UserError(TOO_LONG)
