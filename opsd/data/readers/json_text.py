"""The reader for JSONL files, and for JSON documents that list their rows or map ids to them."""

import json
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import TextIO

from opsd.data.limits import MAX_ROW_CHARACTERS
from opsd.data.names import plain_name
from opsd.data.readers.json_stream import JsonStream, RawValue
from opsd.data.readers.spool import TOO_LONG, NumberedRow
from opsd.errors import UserError

# The keys under which a document may have its list of rows.
_ROW_LIST_KEYS = ("data", "rows", "records", "examples", "samples", "items", "questions", "annotations")


def json_rows(file: TextIO, path: Path, prompt_keys: Collection[str]) -> Iterator[NumberedRow]:
    """Return an iterator over the JSON text of each row of a JSONL file or a JSON document, with its line number.

    The content decides between the two formats, whatever the suffix. JSONL is read by lines, so that a broken row
    spoils no other. `prompt_keys` are the column names by which a row is recognised.
    """
    is_document = _is_document(file, prompt_keys)
    file.seek(0)
    if is_document:
        return _document_rows(JsonStream(file, path, MAX_ROW_CHARACTERS), prompt_keys)
    return _nonblank_lines(file)


def _is_document(file: TextIO, prompt_keys: Collection[str]) -> bool:
    """Return whether a file is a JSON document, as opposed to JSONL, judging by its first two lines."""
    lines = _nonblank_lines(file)
    _, first_line = next(lines, (0, ""))
    if isinstance(first_line, UserError) or first_line.startswith("["):
        return True

    try:
        value = json.loads(first_line)
    except (ValueError, RecursionError):
        # The line either opens a document of several lines, or is a broken row of JSONL.
        _, second_line = next(lines, (0, ""))
        second_text = str(second_line)
        is_followed_by_row = second_text.startswith("{") and second_text.endswith("}")
        return first_line.startswith("{") and (first_line.endswith("[") or not is_followed_by_row)

    # A whole object on one line is a row if it has a prompt. Otherwise it may wrap a list of rows, or map ids to rows.
    if not isinstance(value, dict):
        return False
    members = {plain_name(key): member for key, member in value.items()}
    if any(key in prompt_keys for key in members):
        return False
    if any(key in _ROW_LIST_KEYS for key in members):
        return True
    first_member = next(iter(members.values()), None)
    is_first_member_a_row = isinstance(first_member, dict) and _has_prompt(first_member, prompt_keys)
    return is_first_member_a_row and next(lines, None) is None


def _has_prompt(keys: Collection[str], prompt_keys: Collection[str]) -> bool:
    """Return whether any of an object's `keys` names a prompt, which marks the object as a row."""
    return any(plain_name(key) in prompt_keys for key in keys)


def _nonblank_lines(file: TextIO) -> Iterator[NumberedRow]:
    """Yield each non-blank line, stripped, with its number. A line that is too long is yielded as a `UserError`."""
    line_number = 0
    while line := file.readline(MAX_ROW_CHARACTERS + 1):
        line_number += 1
        if len(line) > MAX_ROW_CHARACTERS and not line.endswith("\n"):
            yield line_number, UserError(TOO_LONG)
            while line and not line.endswith("\n"):
                line = file.readline(MAX_ROW_CHARACTERS)
            continue
        text = line.lstrip().removeprefix("\ufeff").strip()  # concatenated files keep their byte-order marks
        if text:
            yield line_number, text


def _document_rows(stream: JsonStream, prompt_keys: Collection[str]) -> Iterator[NumberedRow]:
    """Yield the rows of every top-level JSON value in the file. Several may follow each other, as `jq` prints them."""
    while opening := stream.peek():
        if opening == "{":
            yield from _object_rows(stream, prompt_keys)
        elif opening == "[":
            yield from map(_as_row, stream.read_items())
        else:
            yield _as_row(stream.read_value())


def _object_rows(stream: JsonStream, prompt_keys: Collection[str]) -> Iterator[NumberedRow]:
    """Yield the rows of the top-level JSON object at the cursor.

    The object may wrap a list of rows (`{"data": [...]}`), map ids to rows (`{"q1": {"prompt": ...}}`), or be a single
    row. It can be read only once, so its members are collected as a single row until they show otherwise.
    """
    line = stream.line
    keys = stream.read_keys()
    members: list[str] = []
    length = 0
    has_prompt = False
    has_long_member = False
    for key_index, key in enumerate(keys):
        if not has_prompt and _opens_row_list(key, stream):
            yield from map(_as_row, stream.read_items())
            _require_no_other_rows(key, keys, stream, prompt_keys)
            return

        has_prompt |= plain_name(key) in prompt_keys
        value = stream.read_member()
        maps_ids_to_rows = key_index == 0 and not has_prompt and _has_prompt(value.keys, prompt_keys)
        if maps_ids_to_rows:
            yield _as_row_with_id(key, value)
            for row_id in keys:
                yield _as_row_with_id(row_id, stream.read_member())
            return

        if value.text is None:
            has_long_member = True
        elif length <= MAX_ROW_CHARACTERS:
            members.append(f"{json.dumps(key)}:{value.text}")
            length += len(members[-1]) + 1

    if has_long_member or length >= MAX_ROW_CHARACTERS:
        yield line, UserError(TOO_LONG)
    else:
        yield line, "{" + ",".join(members) + "}"


def _opens_row_list(key: str, stream: JsonStream) -> bool:
    """Return whether the key just read is a usual name for a list of rows, such as `data`, and an array follows."""
    return stream.peek() == "[" and plain_name(key) in _ROW_LIST_KEYS


def _require_no_other_rows(
    rows_key: str, later_keys: Iterator[str], stream: JsonStream, prompt_keys: Collection[str]
) -> None:
    """Consume the rest of an object whose rows were read from under `rows_key`.

    Raises:
        UserError: If a second list of rows or a prompt follows, which means that `rows_key` may be the wrong choice.
    """
    for key in later_keys:
        if _opens_row_list(key, stream) or plain_name(key) in prompt_keys:
            raise stream.error(f"it is unclear whether the rows are under `{rows_key}`, since `{key}` follows")
        stream.read_member()


def _as_row_with_id(row_id: str, value: RawValue) -> NumberedRow:
    """Return a JSON value as a row, with `row_id` inserted as its `id` if it is an object that has none."""
    has_id = any(plain_name(key) == "id" for key in value.keys)
    if value.text and value.keys and not has_id:
        after_brace = value.text[1:]
        return value.line, '{"id":' + json.dumps(row_id) + "," + after_brace
    return _as_row(value)


def _as_row(value: RawValue) -> NumberedRow:
    """Return a JSON value's line number and text, with a `UserError` instead of the text if it was too long."""
    return value.line, value.text or UserError(TOO_LONG)
