"""Edits to a prompt's messages, which keep one slot for each of its images and videos.

A slot is the place among a message's parts where the next image or video goes. A marker is the text `<image>` or
`<video>`, with which a data file asks for a slot. The last question is the last user turn.
"""

import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

from opsd.errors import UserError
from opsd.types import ImageSlot, Message, Slot, VideoSlot

MARKERS_ADVICE = "if that is plain text, set data.media_markers to false"

_MARKERS: dict[str, Slot] = {"<image>": ImageSlot(), "<video>": VideoSlot()}
_MARKER = re.compile("(<image>|<video>)")
_NUMBERED_MARKER = re.compile(r"<image[ _]?([0-9]{1,2})>")
# These Unicode noncharacters, which no real text contains, stand in for slots while text passes through a template.
_STAND_INS: dict[str, Slot] = {"\ufdd1": ImageSlot(), "\ufdd2": VideoSlot()}
_STAND_IN = re.compile("([\ufdd1\ufdd2])")


def validate_prompt(
    messages: Sequence[Message], field: str, images: int, videos: int, may_be_empty: bool = False
) -> tuple[Message, ...]:
    """Validate a prompt with these numbers of `images` and `videos`, and return it with one slot for each.

    Raises:
        UserError: If the prompt does not end with a user's or a tool's turn, is empty although `may_be_empty` is false,
            or marks some media but not the right number. The message names the prompt as `field`.
    """
    if messages[-1].role not in ("user", "tool") or all(message.role != "user" for message in messages):
        raise UserError(f"`{field}` should end with a user turn, or with one reply to it")
    needs_text = not (images or videos or may_be_empty)
    if needs_text and not messages[last_question_index(messages)].text.strip():
        raise UserError(f"`{field}` is empty")
    for slot, media_count in ((ImageSlot(), images), (VideoSlot(), videos)):
        slot_count = count_slots(messages, slot)
        if slot_count not in (0, media_count):
            raise UserError(
                f"`{field}` marks {slot_count} {slot.kind}(s), but the row has {media_count}; {MARKERS_ADVICE}"
            )
    return with_slots(messages, images, videos)


def with_slots(messages: Sequence[Message], images: int, videos: int) -> tuple[Message, ...]:
    """Return the messages with exactly `images` image slots and `videos` video slots.

    If a kind already has the right number, its slots stay where they are. Otherwise they are all replaced by new ones
    at the start of the first user turn.
    """
    # Videos come first here, so that images end up in front of them.
    for slot, media_count in ((VideoSlot(), videos), (ImageSlot(), images)):
        if count_slots(messages, slot) == media_count:
            continue
        cleared_messages = []
        for message in messages:
            other_parts = tuple(part for part in message.parts if part != slot)
            cleared_messages.append(replace(message, parts=other_parts))
        messages = _with_leading_slots((slot,) * media_count, cleared_messages)
    return tuple(messages)


def with_extra_image(messages: Sequence[Message]) -> tuple[Message, ...]:
    """Return the messages with one more image slot, right after the last one. They must have at least one."""
    message_index = max(index for index, message in enumerate(messages) if ImageSlot() in message.parts)
    parts = messages[message_index].parts
    last_slot = max(index for index, part in enumerate(parts) if part == ImageSlot())
    new_parts = (*parts[: last_slot + 1], ImageSlot(), *parts[last_slot + 1 :])
    return _with_parts(messages, message_index, new_parts)


def with_numbered_images(messages: Sequence[Message], count: int) -> tuple[Sequence[Message], Sequence[int]]:
    """Turn numbered markers such as `<image 2>` into image slots, in a prompt with `count` images.

    An image gets its slot where it is first mentioned, and later mentions become the words "image 2". Images that are
    never mentioned open the first user turn. If the messages already have image slots, the numbers only refer to those,
    and nothing changes.

    Returns:
        The new messages, and the index of the image that belongs in each slot.
    """
    if count_slots(messages, ImageSlot()):
        return messages, range(count)

    mentioned: list[int] = []

    def replace_marker(marker: re.Match[str]) -> str:
        """Return the text that replaces one `<image N>` marker, and record its image's first mention."""
        number = int(marker[1])
        if not 1 <= number <= count:
            raise UserError(f"the prompt marks {marker[0]}, but the row has {count} image(s); {MARKERS_ADVICE}")
        if number - 1 in mentioned:
            return f"image {number}"
        mentioned.append(number - 1)
        # The number stays in the text, since some chat templates move all images to the front.
        return f"image {number} <image>" if count > 1 else "<image>"

    new_messages = []
    for message in messages:
        parts: list[str | Slot] = []
        for part in message.parts:
            if isinstance(part, str) and _NUMBERED_MARKER.search(part):
                parts += split_at_markers(_NUMBERED_MARKER.sub(replace_marker, part))
            else:
                parts.append(part)
        new_messages.append(replace(message, parts=tuple(parts)))
    if not mentioned:
        return messages, range(count)

    unmentioned = [index for index in range(count) if index not in mentioned]
    return _with_leading_slots((ImageSlot(),) * len(unmentioned), new_messages), unmentioned + mentioned


def last_question_index(messages: Sequence[Message]) -> int:
    """Return the index of the last user turn, which tool calls and results may follow, or raise a `UserError`."""
    user_indices = [index for index, message in enumerate(messages) if message.role == "user"]
    if not user_indices:
        raise UserError("the prompt should end with a user turn, or with one reply to it")
    return user_indices[-1]


def _media_come_first(parts: Sequence[str | Slot]) -> bool:
    """Return whether all media slots among a message's parts precede all of its text."""
    return not any(isinstance(part, str) and not isinstance(next_part, str) for part, next_part in pairwise(parts))


def text_with_slots(parts: Sequence[str | Slot]) -> str:
    """Return a message's parts as one string, for a prompt template or a plug-in to rewrite.

    If media are interleaved with the text, each slot becomes a stand-in character, which `with_question` turns back
    into a slot. If they all come first, the string is just the text.
    """
    if _media_come_first(parts):
        return "\n".join(part for part in parts if isinstance(part, str))
    characters = {slot: character for character, slot in _STAND_INS.items()}
    return "".join(part if isinstance(part, str) else characters[part] for part in parts)


def with_question(messages: Sequence[Message], text: str) -> tuple[Message, ...]:
    """Return the messages with `text` in place of the text of the last user turn, which keeps its media.

    If `text` has the stand-in characters from `text_with_slots` for exactly that turn's slots, the media go there.
    Otherwise they go before the text.
    """
    index = last_question_index(messages)
    slots = messages[index].slots
    parts = tuple(_STAND_INS.get(piece, piece) for piece in _STAND_IN.split(text) if piece)
    if Message("user", parts).slots != slots:
        parts = (*slots, _STAND_IN.sub("", text))
    return _with_parts(messages, index, parts)


def with_markers_as_slots(messages: Sequence[Message]) -> tuple[Message, ...]:
    """Turn the `<image>` and `<video>` markers that a template wrote into the last user turn into its slots.

    They replace the slots that the turn had. Without any marker, nothing changes.
    """
    index = last_question_index(messages)
    text = messages[index].text
    if not _MARKER.search(text):
        return tuple(messages)
    return _with_parts(messages, index, split_at_markers(text))


def with_instruction(messages: Sequence[Message], instruction: str) -> tuple[Message, ...]:
    """Return the messages with `instruction` appended to the last user turn, on a new line."""
    index = last_question_index(messages)
    *earlier_parts, last_part = messages[index].parts
    if isinstance(last_part, str):
        return _with_parts(messages, index, (*earlier_parts, f"{last_part}\n{instruction}"))
    return _with_parts(messages, index, (*earlier_parts, last_part, instruction))


def with_system_prompt(messages: Sequence[Message], text: str) -> tuple[Message, ...]:
    """Return the messages with `text` as their system prompt, ahead of any that they already have.

    The two are joined in one turn, since many chat templates accept only one system turn.
    """
    first_message = messages[0]
    if first_message.role != "system":
        return Message("system", (text,)), *messages
    if first_message.text == text:
        return tuple(messages)
    joined_text = f"{text}\n\n{first_message.text}" if first_message.text else text
    return _with_parts(messages, 0, (*first_message.slots, joined_text))


def count_past_exchanges(messages: Sequence[Message]) -> int:
    """Return how many exchanges (a question with its replies) precede the last one, and so could be dropped."""
    return max(0, len(_exchange_starts(messages)) - 1)


def without_oldest_exchanges(messages: Sequence[Message], count: int) -> tuple[Message, ...]:
    """Return the messages without their `count` oldest exchanges, each a question with its replies.

    The system turn and the last exchange always stay. The dropped turns' media move to the first remaining question.
    """
    starts = _exchange_starts(messages)
    drop_start = starts[0]
    drop_end = starts[min(count, len(starts) - 1)]
    dropped_slots = tuple(slot for message in messages[drop_start:drop_end] for slot in message.slots)
    return _with_leading_slots(dropped_slots, [*messages[:drop_start], *messages[drop_end:]])


def count_slots(messages: Sequence[Message], slot: Slot) -> int:
    """Return how many slots of this kind (image or video) the messages have in all."""
    return sum(message.parts.count(slot) for message in messages)


def _exchange_starts(messages: Sequence[Message]) -> list[int]:
    """Return the index at which each exchange starts: that of every user turn that does not follow another."""
    starts = []
    previous_role = ""
    for index, message in enumerate(messages):
        if message.role == "user" and previous_role != "user":
            starts.append(index)
        previous_role = message.role
    return starts


def _with_leading_slots(slots: tuple[Slot, ...], messages: Sequence[Message]) -> tuple[Message, ...]:
    """Return the messages with the media `slots` inserted at the start of the first user turn."""
    first_question = next(index for index, message in enumerate(messages) if message.role == "user")
    return _with_parts(messages, first_question, slots + messages[first_question].parts)


def _with_parts(messages: Sequence[Message], index: int, parts: tuple[str | Slot, ...]) -> tuple[Message, ...]:
    """Return the messages with `parts` as the content of the one at `index`."""
    return (*messages[:index], replace(messages[index], parts=parts), *messages[index + 1 :])


def split_at_markers(text: str) -> tuple[str | Slot, ...]:
    """Split text into strings and media slots at its `<image>` and `<video>` markers.

    Slots keep their places if markers separate several stretches of text. If there is only one stretch, it is stripped,
    and all slots go before it, even those whose markers follow it.
    """
    pieces = _MARKER.split(text)  # text and markers alternate
    if len(pieces) == 1:
        return (text,)
    stretches = [piece.strip() for piece in pieces[::2] if piece.strip()]
    if len(stretches) <= 1:
        slots = [_MARKERS[marker] for marker in pieces[1::2]]
        return (*slots, *stretches)
    return tuple(_MARKERS.get(piece, piece) for piece in pieces if piece)
