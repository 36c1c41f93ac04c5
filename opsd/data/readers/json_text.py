"""Finds the rows of JSONL, or of a JSON document that lists them or keys them by id."""

import json
import re
from collections.abc import Collection, Iterator
from functools import partial
from json.decoder import JSONArray, JSONObject  # type: ignore[attr-defined]
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from opsd.data.limits import MAX_ROW_CHARACTERS
from opsd.data.names import plain_name
from opsd.data.readers.spool import TOO_DEEP, TOO_LONG, NumberedRow
from opsd.errors import UserError

_ROW_LISTS = ("data", "rows", "records", "examples", "samples", "items", "questions", "annotations")
_NOT_SPACE = re.compile(r"[^ \t\n\r\ufeff]")
_LAST_COMMA = re.compile(r"\s*,(?=\s*[]}])")  # which scripts that print a row at a time leave behind
_SKIMMER = json.JSONDecoder(object_pairs_hook=lambda _: None, parse_int=lambda _: None)  # keeps nothing in memory


def json_rows(file: TextIO, path: Path, prompt_keys: Collection[str]) -> Iterator[NumberedRow]:
    is_document = _is_document(file, prompt_keys)
    file.seek(0)
    return _documents(file.read(), path, prompt_keys) if is_document else _lines(file)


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


class _Value(NamedTuple):
    """Where a value lies in the text. `json.loads` does not tell, and an error must name its row's line."""

    start: int
    end: int
    children: Any  # an array's list of values or an object's tuple of keys and values, if it was opened


class _Unusable(json.JSONDecodeError):
    """Valid JSON, whose rows cannot be found."""


def _locate(text: str, start: int, depth: int) -> tuple[_Value, int]:
    """The library does all the parsing. It opens `depth` levels, and calls this function for each value in them."""
    start += text.startswith("\ufeff", start)  # a row that was a file of its own
    opening, each = text[start : start + 1] if depth else "", partial(_locate, depth=depth - 1)
    if opening == "[":
        children, end = JSONArray((text, start + 1), each)
    elif opening == "{":
        children, end = JSONObject((text, start + 1), True, each, None, tuple)
    else:
        try:
            children, end = None, _SKIMMER.raw_decode(text, start)[1]
        except RecursionError:
            raise _Unusable(TOO_DEEP, text, start) from None
    return _Value(start, end, children), comma.end() if (comma := _LAST_COMMA.match(text, end)) else end


def _documents(text: str, path: Path, prompt_keys: Collection[str]) -> Iterator[NumberedRow]:
    """Several may follow each other, as `jq` prints them."""
    end, line, counted = 0, 1, 0
    try:
        while opening := _NOT_SPACE.search(text, end):
            document, end = _locate(text, opening.start(), depth=2 if opening[0] == "{" else 1)
            for offset, row in _rows(text, document, prompt_keys):
                line, counted = line + text.count("\n", counted, offset), offset
                yield line, row if len(row) <= MAX_ROW_CHARACTERS else UserError(TOO_LONG)
    except json.JSONDecodeError as error:
        problem = error.msg if isinstance(error, _Unusable) else f"not valid JSON ({error.msg})"
        raise UserError(f"{path}, line {error.lineno}: {problem}") from None


def _rows(text: str, document: _Value, prompt_keys: Collection[str]) -> Iterator[tuple[int, str]]:
    """A document lists rows, or maps ids to them, or is one, or holds a list of them. Each comes with its offset."""
    if not isinstance(members := document.children, tuple):
        yield from ((each.start, text[each.start : each.end]) for each in ([document] if members is None else members))
        return
    lists = {key for key, value in members if plain_name(key) in _ROW_LISTS and isinstance(value.children, list)}
    telling = [(key, value) for key, value in members if key in lists or plain_name(key) in prompt_keys]
    if members and members[0] not in telling and not _keys(members[0][1]).isdisjoint(prompt_keys):
        for key, value in members:
            row, lacks_id = text[value.start : value.end], (keys := _keys(value)) and "id" not in keys
            yield value.start, f'{{"id":{json.dumps(key)},{row[1:]}' if lacks_id else row
    elif not telling or plain_name(telling[0][0]) in prompt_keys:
        pairs = (f"{json.dumps(key)}:{text[value.start : value.end]}" for key, value in members)
        yield document.start, f"{{{','.join(pairs)}}}"  # joined anew, which drops a last comma
    elif len(telling) == 1:
        yield from _rows(text, telling[0][1], prompt_keys)
    else:
        problem = f"it is unclear whether the rows are under `{telling[0][0]}`, since `{telling[1][0]}` follows"
        raise _Unusable(problem, text, telling[1][1].start)


def _keys(value: _Value) -> set[str]:
    return {plain_name(key) for key, _ in value.children} if isinstance(value.children, tuple) else set()
