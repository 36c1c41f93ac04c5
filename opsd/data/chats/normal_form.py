"""Conversion between native turns (transformers' dictionaries) and `Message`s, from which all prompts are rendered."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from opsd.data.chats.calls import are_calls, read_calls
from opsd.data.chats.thoughts import CONTROL_TOKEN_MARKS, split_thought, with_think_tags
from opsd.data.chats.turns import Turn
from opsd.data.columns import parse_cell
from opsd.data.messages import split_at_markers
from opsd.types import Call, ImageSlot, Message, Slot, VideoSlot

_SLOTS: dict[str, Slot] = {"image": ImageSlot(), "video": VideoSlot()}


def parse_turns(turns: Sequence[Turn], markers: bool) -> tuple[Message, ...]:
    """Convert native turns into `Message`s. With `markers`, `<image>` and `<video>` in the text become media slots."""
    return tuple(_parse_turn(turn, markers) for turn in turns)


def parse_reply(text: str) -> Message:
    """Convert a reply's text, such as a row's answer, into an assistant's `Message` with its thought split off."""
    return _parse_turn({"role": "assistant", "content": with_think_tags(text, CONTROL_TOKEN_MARKS)}, markers=False)


def parse_calls(text: str) -> tuple[Call, ...]:
    """Parse a text that is the JSON of one or more tool calls. For any other text the result is empty."""
    value = parse_cell(text)
    if not are_calls(value):
        return ()
    return tuple(_parse_call(call) for call in read_calls(value, "answer"))


def as_chat(messages: Sequence[Message]) -> list[Turn]:
    """Convert `Message`s into the dictionaries that chat templates take.

    The content is always a list of typed parts, since LLaVA-OneVision's template drops a plain string.
    """
    return [_native_turn(message) for message in messages]


def as_plain_message(message: Message) -> Message:
    """Return a message with its thought and tool calls written into its text, for code that handles only text."""
    return with_calls_in_text(with_thought_in_text(message))


def with_thought_in_text(message: Message) -> Message:
    """Return a message with its thought moved to the start of its text, in `<think>` tags.

    No whitespace is added, so this restores the text from which the thought was split.
    """
    if message.thought is None:
        return message
    tagged_thought = f"<think>{message.thought}</think>"
    first_part, *later_parts = message.parts
    if isinstance(first_part, str):
        parts = (tagged_thought + first_part, *later_parts)
    else:
        parts = (tagged_thought, first_part, *later_parts)
    return replace(message, parts=parts, thought=None)


def with_calls_in_text(message: Message) -> Message:
    """Return a message with its tool calls moved to the end of its text, each as JSON in `<tool_call>` tags."""
    if not message.calls:
        return message
    tagged_calls = [f"<tool_call>{json.dumps(call.function, ensure_ascii=False)}</tool_call>" for call in message.calls]
    calls_text = "\n".join(tagged_calls)

    *earlier_parts, last_part = message.parts
    if not isinstance(last_part, str):
        parts = (*earlier_parts, last_part, calls_text)
    elif last_part.rstrip():
        parts = (*earlier_parts, f"{last_part.rstrip()}\n{calls_text}")
    else:
        parts = (*earlier_parts, calls_text)
    return replace(message, parts=parts, calls=())


def _parse_turn(turn: Turn, markers: bool) -> Message:
    """Convert one native turn into a `Message`, moving a thought at the start of a reply's text into its own field."""
    content = turn["content"]
    typed_parts = [{"type": "text", "text": content}] if isinstance(content, str) else list(content)
    thought = turn.get("reasoning_content")
    if turn["role"] == "assistant" and typed_parts[0]["type"] == "text":
        thought, text = _separate_thought(thought, typed_parts[0]["text"])
        typed_parts[0] = {"type": "text", "text": text}
    return Message(
        role=turn["role"],
        parts=_parse_parts(typed_parts, markers) or ("",),
        thought=thought,
        calls=tuple(_parse_call(call) for call in turn.get("tool_calls", ())),
        call_id=turn.get("tool_call_id", ""),
        tool_name=turn.get("name", ""),
    )


def _separate_thought(keyed_thought: str | None, content: str) -> tuple[str | None, str]:
    """Return a reply's whole thought, and its `content` without the leading `<think>` block.

    `keyed_thought` is the turn's `reasoning_content`. A thought in the content is appended to it, unless it repeats it.
    """
    if keyed_thought is None:
        return split_thought(content)
    if not content.lstrip().startswith("<think>"):
        return keyed_thought, content
    inline_thought, text = split_thought(content)
    assert inline_thought is not None
    if inline_thought.strip() in keyed_thought:
        return keyed_thought, text
    return f"{keyed_thought}\n\n{inline_thought}", text


def _parse_parts(typed_parts: Sequence[Mapping[str, str]], markers: bool) -> tuple[str | Slot, ...]:
    """Convert typed content parts into strings and media slots. With `markers`, text is split at `<image>` too."""
    parts: list[str | Slot] = []
    for part in typed_parts:
        if part["type"] != "text":
            parts.append(_SLOTS[part["type"]])
        elif markers:
            parts += split_at_markers(part["text"])
        else:
            parts.append(part["text"])
    return tuple(parts)


def _parse_call(native_call: Mapping[str, Any]) -> Call:
    """Convert a tool call from transformers' dictionary into a `Call`, whose arguments are JSON text."""
    function = native_call["function"]
    arguments = json.dumps(function["arguments"], ensure_ascii=False, default=str)
    return Call(function["name"], arguments, native_call.get("id", ""))


def _native_turn(message: Message) -> Turn:
    """Convert a `Message` into the dictionary that chat templates take, leaving out the keys that would be empty."""
    # A blank `reasoning_content` would be read back as no thought, so a blank thought stays in the text.
    if message.thought is not None and not message.thought.strip():
        message = with_thought_in_text(message)
    optional_keys = {
        "reasoning_content": message.thought,
        "tool_calls": [_native_call(call) for call in message.calls],
        "tool_call_id": message.call_id,
        "name": message.tool_name,
    }
    turn = {"role": message.role, "content": [_typed_part(part) for part in message.parts]}
    return turn | {key: value for key, value in optional_keys.items() if value}


def _typed_part(part: str | Slot) -> dict[str, str]:
    """Convert a message's string or media slot into a typed content part for a chat template."""
    if isinstance(part, str):
        return {"type": "text", "text": part}
    return {"type": part.kind}


def _native_call(call: Call) -> dict[str, Any]:
    """Convert a `Call` into the dictionary that chat templates take."""
    native = {"type": "function", "function": call.function}
    if call.id:
        native["id"] = call.id
    return native
