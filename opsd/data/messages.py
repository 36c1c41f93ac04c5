"""Messages with one slot for each image and video."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from opsd.errors import UserError
from opsd.types import ImageSlot, Message, Slot, VideoSlot

_MARKERS: dict[str, Slot] = {"<image>": ImageSlot(), "<video>": VideoSlot()}
_MARKER = re.compile("(<image>|<video>)")


def parse_turns(turns: Sequence[Mapping[str, Any]]) -> tuple[Message, ...]:
    return tuple(Message(turn["role"], _parts(turn["content"])) for turn in turns)


def parse_prompt(turns: Sequence[Mapping[str, Any]], field: str, images: int, videos: int) -> tuple[Message, ...]:
    """`turns` are native; `field` names them in errors."""
    messages = parse_turns(turns)
    if messages[-1].role != "user":
        raise UserError(f"`{field}` should end with a user turn, or with one reply to it")
    if not images and not videos and not messages[-1].text.strip():
        raise UserError(f"`{field}` is empty")
    for slot, count in ((ImageSlot(), images), (VideoSlot(), videos)):
        if (marked := count_slots(messages, slot)) not in (0, count):
            raise UserError(f"`{field}` marks {marked} {slot.kind}(s), but the row has {count}")
    return with_slots(messages, images, videos)


def with_slots(messages: Sequence[Message], images: int, videos: int) -> tuple[Message, ...]:
    """Keeps each kind's slots if there is one an item; otherwise the items open the first user turn."""
    for slot, count in ((VideoSlot(), videos), (ImageSlot(), images)):
        if count_slots(messages, slot) != count:
            cleared = [replace(each, parts=tuple(part for part in each.parts if part != slot)) for each in messages]
            messages = _opened_with((slot,) * count, cleared)
    return tuple(messages)


def with_question(messages: Sequence[Message], text: str) -> tuple[Message, ...]:
    """Replaces the text of the last turn, keeping its media ahead of it."""
    return (*messages[:-1], Message("user", (*messages[-1].slots, text)))


def with_instruction(messages: Sequence[Message], instruction: str) -> tuple[Message, ...]:
    *parts, last = messages[-1].parts
    ending = (f"{last}\n{instruction}",) if isinstance(last, str) else (last, instruction)
    return (*messages[:-1], Message("user", (*parts, *ending)))


def earlier_exchanges(messages: Sequence[Message]) -> int:
    return max(0, len(_exchange_starts(messages)) - 1)


def without_oldest(messages: Sequence[Message], exchanges: int) -> tuple[Message, ...]:
    """Drops whole questions with their replies. The system turn and the last question stay, and so do all media."""
    starts = _exchange_starts(messages)
    first, kept = starts[0], starts[min(exchanges, len(starts) - 1)]
    media = tuple(slot for message in messages[first:kept] for slot in message.slots)
    return _opened_with(media, [*messages[:first], *messages[kept:]])


def count_slots(messages: Sequence[Message], slot: Slot) -> int:
    return sum(message.parts.count(slot) for message in messages)


def as_chat(messages: Sequence[Message]) -> list[dict[str, Any]]:
    """Typed content, because LLaVA-OneVision's chat template renders nothing of a plain string."""
    return [
        {
            "role": message.role,
            "content": [
                {"type": "text", "text": part} if isinstance(part, str) else {"type": part.kind}
                for part in message.parts
            ],
        }
        for message in messages
    ]


def _exchange_starts(messages: Sequence[Message]) -> list[int]:
    roles = ["", *(message.role for message in messages)]
    return [index for index, message in enumerate(messages) if message.role == "user" and roles[index] != "user"]


def _opened_with(slots: tuple[Slot, ...], messages: Sequence[Message]) -> tuple[Message, ...]:
    first = next(index for index, message in enumerate(messages) if message.role == "user")
    return (*messages[:first], Message("user", slots + messages[first].parts), *messages[first + 1 :])


def _parts(content: str | Sequence[Mapping[str, str]]) -> tuple[str | Slot, ...]:
    if isinstance(content, str):
        return _split_at_markers(content)
    pieces = (_split_at_markers(part["text"] if part["type"] == "text" else f"<{part['type']}>") for part in content)
    return tuple(piece for each in pieces for piece in each)


def _split_at_markers(text: str) -> tuple[str | Slot, ...]:
    """Markers between stretches of text keep their places. Before or after the only one, they mean media first."""
    pieces = _MARKER.split(text)
    if len(pieces) == 1:
        return (text,)
    words = [piece.strip() for piece in pieces[::2] if piece.strip()]
    if len(words) <= 1:
        return (*(_MARKERS[marker] for marker in pieces[1::2]), *words)
    return tuple(_MARKERS.get(piece, piece) for piece in pieces if piece)
