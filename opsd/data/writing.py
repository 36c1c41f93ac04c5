"""Writing of an example as a row in opsd's own layout, for `opsd convert`. It reads back as the same example."""

import base64
import json
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from opsd.data.chats.normal_form import as_chat, as_plain_message, parse_reply
from opsd.data.chats.turns import is_chat, parse_chat_cell
from opsd.data.names import COLUMN_NAMES, KNOWN_KEYS, REPLY_KEYS, plain_name
from opsd.types import ColumnRole, Example, ImageSlot, Message, VideoSlot, View


def as_native_json(example: Example) -> str:
    """Return an example as one line of JSONL in opsd's own layout, which reads back as the same example."""
    return json.dumps(_native_row(example), ensure_ascii=False, default=_serialize_value)


def _native_row(example: Example) -> dict[str, Any]:
    """Return an example as a row: opsd's own fields, as far as it needs them, and then its other columns."""
    row: dict[str, Any] = {"id": example.id, "prompt": _prompt_cell(example.student)}
    row["images"] = [image.path for image in example.student.images]
    if example.student.videos:
        row["videos"] = [video.content for video in example.student.videos]
    if example.answers:
        row["answer"] = example.answers[0] if len(example.answers) == 1 else example.answers

    # Without a `completion`, the first answer would be read back as the demonstration.
    reply = example.demonstration
    if reply is not None:
        is_first_answer = bool(example.answers) and reply == parse_reply(example.answers[0])
        if not is_first_answer:
            row["completion"] = as_chat([reply])

    if "teacher_prompt" in example.fields:
        row["teacher_prompt"] = _prompt_cell(example.teacher)
    if ColumnRole.OPTIONS in example.roles.values():
        row["options"] = example.options or example.fields.get("options", [])
    if example.student.tools:
        row["tools"] = json.loads(example.student.tools)
    return row | dict(_other_columns(example, row))


def _other_columns(example: Example, native_keys: Collection[str]) -> Iterator[tuple[str, Any]]:
    """Yield the name and value of each column to write beside the `native_keys` of a converted row.

    A column that went unused, but would be recognised when the converted file is read, gets the prefix `unread_`.
    """
    omitted_names = _omitted_names(example, native_keys)
    is_reply_rejected = ColumnRole.REJECTION in example.roles.values()
    for key, value in example.fields.items():
        name = plain_name(key)
        is_second_spelling = key != name and name in KNOWN_KEYS  # `fields` has it under its standard name too
        if name in omitted_names or is_second_spelling:
            continue
        was_disabled = value and any(name in COLUMN_NAMES[field] for field in ("system", "tools", "audio"))
        is_unread_reply = name in REPLY_KEYS and is_chat(parse_chat_cell(value)) and not is_reply_rejected
        if was_disabled or is_unread_reply:
            yield f"unread_{name}", value
        else:
            yield key, value


def _omitted_names(example: Example, native_keys: Collection[str]) -> set[str]:
    """Return the snake-case names of the columns that a converted row omits, since its `native_keys` replace them."""
    preserved_roles = (ColumnRole.UNREAD, ColumnRole.TEMPLATE, ColumnRole.REJECTION)
    names = {plain_name(key) for key, role in example.roles.items() if role not in preserved_roles}
    names |= {*native_keys, "videos", "answer", "bbox_xywh"}
    # A teacher, a template or a reward function may still need these.
    names -= {"solution", "bbox", "reward_model", "teacher_images", "teacher_videos"}

    reply = example.demonstration
    if reply is not None and example.fields.get("response") == as_plain_message(reply).text:
        names.add("response")
    return names


def _prompt_cell(view: View) -> str | list[dict[str, Any]]:
    """Return a view's prompt as a plain string if that would read back the same, and otherwise as a list of turns."""
    messages = view.messages
    if view.prefill:
        messages = (*messages, Message("assistant", (view.prefill,)))

    # A string is read as one user turn, with all of its images and then its videos before the text.
    first_message = messages[0]
    default_slots = (ImageSlot(),) * len(view.images) + (VideoSlot(),) * len(view.videos)
    if len(messages) == 1 and first_message.parts == (*default_slots, first_message.text):
        return first_message.text
    return as_chat(messages)


def _serialize_value(value: Any) -> str:
    """Return a value that JSON lacks as text: bytes as a base64 `data:` URL, and a path as an absolute one."""
    if isinstance(value, bytes):
        return "data:;base64," + base64.b64encode(value).decode()
    if isinstance(value, Path):
        return str(value.absolute())
    return str(value)
