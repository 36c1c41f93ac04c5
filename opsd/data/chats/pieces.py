"""Reading of a message's content into pieces: text, media, thoughts, tool calls and tool results."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from opsd.data.chats.calls import NativeCall, read_calls
from opsd.data.chats.keys import first_value, with_plain_keys
from opsd.data.names import plain_name
from opsd.errors import UserError


@dataclass(frozen=True)
class TextPiece:
    """Ordinary text in a message."""

    text: str
    is_typed: bool = True  # False if the content was a bare string, and not a list of typed parts


@dataclass(frozen=True)
class MediaPiece:
    """An image or a video in a message."""

    kind: str  # "image" or "video"
    source: Any  # its path, URL or bytes, or None if a column of the row supplies it


@dataclass(frozen=True)
class ThoughtPiece:
    """The assistant's reasoning, without tags."""

    text: str


@dataclass(frozen=True)
class CallsPiece:
    """One or more tool calls by the assistant."""

    calls: list[NativeCall]


@dataclass(frozen=True)
class ResultPiece:
    """What a tool returned. The call's id and the tool's name are empty if the data does not give them."""

    content: list["Piece"]
    call_id: str
    tool_name: str


Piece = TextPiece | MediaPiece | ThoughtPiece | CallsPiece | ResultPiece

# The values of a content part's `type`. Gemini's and Bedrock's parts have none, and use it as their content's key.
_TEXT_TYPES = ("text", "input_text", "output_text", "refusal")
_THOUGHT_TYPES = ("thinking", "reasoning", "think", "thought", "reasoning_content", "reasoning_text", "summary_text")
_CALL_TYPES = ("tool_call", "tool_calls", "tool_use", "function_call")
_RESULT_TYPES = ("tool_result", "tool_response", "function_response", "function_call_output")
_MEDIA_TYPES = {"image": "image", "image_url": "image", "input_image": "image", "video": "video", "video_url": "video"}
_TYPES = (*_TEXT_TYPES, *_THOUGHT_TYPES, *_CALL_TYPES, *_RESULT_TYPES, *_MEDIA_TYPES)
_TAGGED_THOUGHT = re.compile("<think>(.*)</think>", re.DOTALL)

RESULT_KEYS = ("content", "value", "parts", "output", "response", "result", "text")
_CALL_ID_KEYS = ("tool_call_id", "call_id", "tool_use_id")
_KEYS_BESIDE_A_RESULT = ("role", "from", "type", "name", "id", *_CALL_ID_KEYS)


def is_standalone_part(entry: Mapping[str, Any]) -> bool:
    """Return whether a chat's entry is a thought, a call or a result without a role, as in OpenAI's Responses API."""
    return entry.get("type") in ("reasoning", "function_call", "function_call_output")


def are_parts_of_a_reply(value: Any) -> bool:
    """Return whether a column's value is one reply's list of typed parts, with a thought or a tool call among them."""
    if not isinstance(value, list) or not all(isinstance(part, dict) and "role" not in part for part in value):
        return False
    part_types = [part.get("type") for part in value]
    are_all_known = all(part_type in _TYPES for part_type in part_types)
    return are_all_known and any(part_type in (*_THOUGHT_TYPES, *_CALL_TYPES) for part_type in part_types)


def read_content(content: Any, column: str) -> list[Piece]:
    """Convert a message's `content`, which is a string, a number or a list of typed parts, into pieces."""
    if isinstance(content, str | int | float):
        return [TextPiece(str(content), is_typed=False)]
    if isinstance(content, list):
        return [_read_part(part, column) for part in content]
    raise UserError(f"each message of `{column}` needs `content`: a string or a list of typed parts")


def read_result(message: Mapping[str, Any], column: str) -> ResultPiece:
    """Read what a tool returned from a message or a content part, whose keys are in snake case.

    A result that is neither text nor typed parts is written as JSON. If no key such as `content` or `output` holds the
    result, the message's remaining keys are the result.
    """
    content = first_value(message, *RESULT_KEYS)
    if content is None:
        remainder = {key: value for key, value in message.items() if key not in _KEYS_BESIDE_A_RESULT}
        content = remainder or ""
    if isinstance(content, str) or _are_typed_parts(content):
        pieces = read_content(content, column)
    else:
        pieces = [TextPiece(json.dumps(content, ensure_ascii=False, default=str), is_typed=False)]
    call_id = first_value(message, *_CALL_ID_KEYS)
    return ResultPiece(pieces, str(call_id or ""), str(message.get("name", "")))


def read_thought(value: Any, column: str) -> ThoughtPiece:
    """Read the assistant's reasoning from a string, or from the lists and mappings in which APIs nest it.

    Raises:
        UserError: If it has no readable text, for example because it is encrypted.
    """
    if isinstance(value, str):
        tagged = _TAGGED_THOUGHT.fullmatch(value.strip())  # some datasets keep the tags
        return ThoughtPiece(tagged[1] if tagged else value)
    if isinstance(value, list):
        return ThoughtPiece("\n".join(read_thought(item, column).text for item in value))
    if isinstance(value, dict):
        part = with_plain_keys(value)
        nested = first_value(part, "text", "value", "content", *_THOUGHT_TYPES, "summary")
        is_encrypted = not nested and "encrypted_content" in part
        if nested is not None and not is_encrypted:
            return read_thought(nested, column)
    raise UserError(f"a thought in `{column}` should be text, and an encrypted one cannot be read; got {value!r:.80}")


def _read_part(raw_part: Any, column: str) -> Piece:
    """Convert one typed part of a message's content into a piece, or raise a `UserError` if its type is unknown."""
    part = with_plain_keys(raw_part) if isinstance(raw_part, dict) else {}
    part_type = _type_of(part)
    if part_type in _THOUGHT_TYPES or part_type == "redacted_thinking" or part.get("thought") is True:
        return read_thought(raw_part, column)
    if part_type in _TEXT_TYPES:
        text = first_value(part, "text", "value", part_type)
        if isinstance(text, str):
            return TextPiece(text)
    if part_type in _CALL_TYPES:
        nested_calls = first_value(part, part_type, "value", "text")
        return CallsPiece(read_calls(nested_calls or raw_part, column))
    if part_type in _RESULT_TYPES:
        nested_result = part.get(part_type)
        if isinstance(nested_result, dict):
            part = with_plain_keys(nested_result)
        return read_result(part, column)
    if part_type in _MEDIA_TYPES:
        kind = _MEDIA_TYPES[part_type]
        if isinstance(part.get("source"), dict):  # Anthropic
            part = with_plain_keys(part["source"])
        source = first_value(part, kind, f"{kind}_url", "path", "url", "value", "data")
        return MediaPiece(kind, source or None)
    raise UserError(
        f"a part of `{column}` should have the `type` text, image or video, or be a thought, a call or a result; "
        f"got {raw_part!r:.80}"
    )


def _type_of(part: Mapping[str, Any]) -> str:
    """Return a content part's `type`, or else its first key that is the name of a type, or else `""`."""
    if "type" in part:
        return plain_name(str(part["type"]))
    return next((key for key in part if key in _TYPES), "")


def _are_typed_parts(content: Any) -> bool:
    """Return whether a tool's result is a list of typed content parts, as opposed to the tool's own records.

    Records may well have a `type` or a `text`, so a part must have a known `type`, or a type's name as its only key.
    """
    if not isinstance(content, list) or not content or not all(isinstance(item, dict) for item in content):
        return False
    for item in content:
        part = with_plain_keys(item)
        is_shaped_like_part = len(part) == 1 or "type" in part
        if not is_shaped_like_part or _type_of(part) not in (*_TEXT_TYPES, *_MEDIA_TYPES, *_RESULT_TYPES):
            return False
    return True
