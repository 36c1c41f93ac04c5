"""Turns a row's prompt into messages with one slot for each image."""

from collections.abc import Sequence
from typing import Any

from opsd.errors import UserError
from opsd.types import ImageSlot, Message

IMAGE_MARKER = "<image>"
ROLES = ("system", "user", "assistant")


def parse_prompt(prompt: Any, field: str, images: int) -> tuple[Message, ...]:
    """`prompt` is a string or chat messages; `field` names it in errors."""
    if isinstance(prompt, str):
        prompt = [{"role": "user", "content": prompt}]
    if not isinstance(prompt, list) or not prompt:
        raise UserError(f"`{field}` should be a string or a list of chat messages")
    messages = tuple(_parse_message(message, field) for message in prompt)
    if messages[-1].role != "user":
        raise UserError(f"`{field}` should end with a user turn; the reference reply goes in `answer`")
    if not images and not messages[-1].text.strip():
        raise UserError(f"`{field}` is empty")
    slots = _count_slots(messages)
    if slots not in (0, images):
        raise UserError(f"`{field}` marks {slots} image(s), but the row has {images}")
    return with_slots(messages, images)


def with_slots(messages: Sequence[Message], images: int) -> tuple[Message, ...]:
    """Keeps the slots if there is one an image; otherwise the images open the first user turn."""
    if _count_slots(messages) == images:
        return tuple(messages)
    first_user = next(index for index, message in enumerate(messages) if message.role == "user")
    return tuple(
        Message(message.role, (ImageSlot(),) * (images if index == first_user else 0) + _texts(message))
        for index, message in enumerate(messages)
    )


def with_question(messages: Sequence[Message], text: str) -> tuple[Message, ...]:
    """Replaces the text of the last turn, keeping its images ahead of it."""
    slots = (ImageSlot(),) * _count_slots(messages[-1:])
    return (*messages[:-1], Message("user", (*slots, text)))


def as_chat(messages: Sequence[Message]) -> list[dict[str, Any]]:
    """Typed content, because LLaVA-OneVision's chat template renders nothing of a plain string."""
    return [
        {
            "role": message.role,
            "content": [
                {"type": "text", "text": part} if isinstance(part, str) else {"type": "image"} for part in message.parts
            ],
        }
        for message in messages
    ]


def _texts(message: Message) -> tuple[str, ...]:
    return tuple(part for part in message.parts if isinstance(part, str))


def _count_slots(messages: Sequence[Message]) -> int:
    return sum(isinstance(part, ImageSlot) for message in messages for part in message.parts)


def _parse_message(message: Any, field: str) -> Message:
    if not isinstance(message, dict) or message.get("role") not in ROLES:
        raise UserError(f"each message of `{field}` needs a `role` of {', '.join(ROLES)}")
    content = message.get("content")
    if isinstance(content, str):
        return Message(message["role"], _split_at_markers(content))
    if not isinstance(content, list) or not content:
        raise UserError(f"each message of `{field}` needs `content`: a string or a list of typed parts")
    return Message(message["role"], tuple(piece for part in content for piece in _parse_part(part, field)))


def _parse_part(part: Any, field: str) -> tuple[str | ImageSlot, ...]:
    given = {key: value for key, value in part.items() if value is not None} if isinstance(part, dict) else {}
    if given == {"type": "image"}:
        return (ImageSlot(),)
    if given.get("type") == "text" and isinstance(given.get("text"), str):
        return _split_at_markers(given["text"])
    raise UserError(
        f'a part of `{field}` should be {{"type": "text", "text": ...}} or {{"type": "image"}}, '
        f"with the files listed in `images`; got {part!r:.80}"
    )


def _split_at_markers(text: str) -> tuple[str | ImageSlot, ...]:
    """Markers between stretches of text keep their places. Before or after the only one, they mean images first."""
    if IMAGE_MARKER not in text:
        return (text,)
    pieces = text.split(IMAGE_MARKER)
    words = [piece.strip() for piece in pieces if piece.strip()]
    if len(words) <= 1:
        return (ImageSlot(),) * (len(pieces) - 1) + tuple(words)
    parts: list[str | ImageSlot] = [pieces[0]]
    for piece in pieces[1:]:
        parts += [ImageSlot(), piece]
    return tuple(part for part in parts if part != "")
