"""Rewrites a row of any known layout as a native one. Each row is judged by its own fields."""

import ast
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from opsd.data.names import (
    ANSWER_KEYS,
    CONVERSATION_KEYS,
    IMAGE_SUFFIXES,
    KNOWN_KEYS,
    MEDIA_KEYS,
    QUESTION_KEYS,
    VIDEO_SUFFIXES,
    plain_name,
)
from opsd.data.turns import Chat, LastQuestion, is_chat, read_chat, reply_text
from opsd.errors import UserError

Row = dict[str, Any]

_LONGEST_LITERAL = 100_000  # Python's parser needs a hundred times a text's size


def to_native(written: Mapping[str, Any], columns: Mapping[str, str]) -> Row:
    """Media become lists of names or bytes. Fields that no layout claims are kept as they are."""
    row = _with_plain_names(written, columns)
    is_native = "prompt" in row
    chat = _take_prompt(row)
    native: Row = {"prompt": chat.turns}
    _take_answer(row, chat, native)
    for field, keys in MEDIA_KEYS.items():
        if (media := _take_media(row, keys)) is not None:
            native[field] = media
    _add_inline_media(native, chat, "")

    if "teacher_prompt" in row:
        given = _parsed_chat(row.pop("teacher_prompt"))
        told = read_chat(given, "teacher_prompt")
        _add_inline_media(native, told, "teacher_")
        native["teacher_prompt"] = LastQuestion(told.turns) if isinstance(given, str) and not is_native else told.turns
    if "bbox" in row:
        row["bbox"] = _parsed(row["bbox"])
    if native.keys().isdisjoint(MEDIA_KEYS):
        _refuse_unread_media(row)
    return native | row


def _with_plain_names(written: Mapping[str, Any], columns: Mapping[str, str]) -> Row:
    """Tables exported to JSON write null where a row has no value."""
    row: Row = {}
    mapped = {plain_name(column) for column in columns.values()}
    for key, value in written.items():
        name = plain_name(key)
        if value is not None and name not in mapped:
            name = name if name in KNOWN_KEYS else key
            if name in row:
                raise UserError(f"`{name}` is given twice, in different spellings")
            row[name] = value
    for field, column in columns.items():
        if (value := _column(written, column)) is not None:
            for rival in next((keys for keys in MEDIA_KEYS.values() if field in keys), ()):
                row.pop(rival, None)
            row[field] = value
        elif field == "prompt":
            raise UserError(f"data.columns takes the prompt from `{column}`; the row has {', '.join(written)}")
    return row


def has_column(written: Mapping[str, Any], column: str) -> bool:
    return _column(written, column) is not None


def _column(node: Any, column: str) -> Any:
    """A dot reaches into a nested field."""
    if not isinstance(node, Mapping):
        return None
    by_name = {plain_name(key): value for key, value in node.items()}
    if plain_name(column) in by_name or "." not in column:
        return by_name.get(plain_name(column))
    outer, _, inner = column.partition(".")
    return _column(by_name.get(plain_name(outer)), inner)


def _take_prompt(row: Row) -> Chat:
    for keys in (("prompt",), CONVERSATION_KEYS, QUESTION_KEYS):
        if given := [key for key in keys if key in row]:
            break
    else:
        fields = ", ".join(row) or "none"
        raise UserError(f"the row has no `prompt` (its fields: {fields}); name the right one in data.columns")
    if len(given) > 1:
        raise UserError(f"`{given[0]}` or `{given[1]}` could be the prompt; name one in data.columns")
    key, prompt = given[0], _parsed_chat(row.pop(given[0]))
    if key == "instruction" and isinstance(prompt, str) and isinstance(row.get("input"), str):
        prompt = f"{prompt}\n{row.pop('input')}".strip()
    if key in CONVERSATION_KEYS and isinstance(prompt, str):
        raise UserError(f"`{key}` should be a list of turns")
    chat = read_chat(prompt, key)
    if key != "prompt":  # in a native row, these two are fields like any other
        history = _parsed(row.pop("history", None) or [])
        system = [{"role": "system", "content": text}] if (text := row.pop("system", None)) else []
        if not isinstance(history, list):
            raise UserError("`history` should be a list of [question, answer] pairs")
        if system or history:
            chat = read_chat([*system, *history], "history") + chat
    return chat


def _take_answer(row: Row, chat: Chat, native: Row) -> None:
    """A conversation's last reply is the answer, unless the row names another; then it stays as `response`."""
    reply = reply_text(chat.turns.pop()) if len(chat.turns) > 1 and chat.turns[-1]["role"] == "assistant" else None
    graded = row.get("reward_model")
    if "answer" not in row and isinstance(graded, dict) and graded.get("ground_truth") is not None:
        row["answer"] = graded["ground_truth"]
    key = next((key for key in (ANSWER_KEYS if reply is None else ("answer",)) if key in row), None)
    if key is None:
        if reply is not None:
            native["answer"] = reply
        return
    answer = _parsed_chat(row.pop(key))
    native["answer"] = reply_text(read_chat(answer, key).turns[-1]) if is_chat(answer) else answer
    if reply is not None:
        row.setdefault("response", reply)


def _take_media(row: Row, keys: Sequence[str]) -> list[Any] | None:
    """None when the row has none of `keys`."""
    given = [key for key in keys if key in row]
    if not given:
        return None
    key, values = given[0], [_parsed(row.pop(each)) for each in given]
    items = values[0] if isinstance(values[0], list) else [values[0]] if values[0] != "" else []
    # Beside embedded images, another of these is often their file names.
    if len(given) > 1 and not any(isinstance(item, dict | bytes) for item in items):
        raise UserError(f"give `{given[0]}` or `{given[1]}`, not both")
    media = [_media_item(item, key, may_nest="video" in key) for item in items]
    is_frames = [isinstance(item, str) and item.lower().endswith(IMAGE_SUFFIXES) for item in media]
    if key == "imgname":
        row[key] = values[0]  # ChartQA's table has the same name
    return [media] if "video" in key and len(media) > 1 and all(is_frames) else media


def _media_item(item: Any, key: str, may_nest: bool) -> Any:
    if may_nest and isinstance(item, list) and item:
        return [_media_item(frame, key, may_nest=False) for frame in item]
    if isinstance(item, dict):
        inner = next(filter(None, map(item.get, ("bytes", "path", "image", "video", "url"))), None)
        return _media_item(inner, key, may_nest)
    if not isinstance(item, str | bytes) or not item.strip():
        raise UserError(f"`{key}` should be a file path or a list of them")
    return item.strip() if isinstance(item, str) else item


def _add_inline_media(native: Row, chat: Chat, prefix: str) -> None:
    for field, inline in ((f"{prefix}images", chat.images), (f"{prefix}videos", chat.videos)):
        if inline:
            items = [_media_item(item, field, may_nest="video" in field) for item in inline]
            if (native.get(field) or items) != items:
                raise UserError(f"the prompt names its own {field}, and `{field}` lists others")
            native[field] = items


def _refuse_unread_media(row: Row) -> None:
    """Otherwise a column of an unknown name would make a text-only row of each, and nobody would notice."""
    for key, value in row.items():
        item = value[0] if isinstance(value, list) and value else value
        item = item.get("bytes") or item.get("path") if isinstance(item, dict) else item
        is_file = isinstance(item, str) and item[-5:].lower().endswith(IMAGE_SUFFIXES + VIDEO_SUFFIXES)
        if is_file or isinstance(item, bytes):
            raise UserError(
                f"`{key}` looks like media, and the row has none; set data.columns to {{images: {key}}}, "
                'or give the row "images": []'
            )


def _parsed(value: Any) -> Any:
    """A list that a table holds as text, in JSON or as pandas writes it."""
    if not isinstance(value, str) or not re.match(r"\s*[\[(]", value):
        return value
    for parse in (json.loads, ast.literal_eval)[: 1 if len(value) > _LONGEST_LITERAL else 2]:
        try:
            parsed = parse(value.strip())
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
        return list(parsed) if isinstance(parsed, list | tuple) else value
    return value


def _parsed_chat(value: Any) -> Any:
    """Other text that reads as a list, such as the answer `[1, 2]`, stays text."""
    parsed = _parsed(value) if isinstance(value, str) and re.match(r"\s*\[\s*\{", value) else value
    return parsed if is_chat(parsed) else value
