"""The insertion of an episode's opening, which is what the environment's `reset` returned, into its prompts.

A view is one model's version of an example: its messages and its media.
"""

from dataclasses import replace

from opsd.types import Example, Message, Observation, Slot, View

_Parts = tuple[str | Slot, ...]  # the content of a message: texts, and slots that stand for media


def with_opening(example: Example, opening: Observation | None) -> Example:
    """Return the example with the observation from the environment's `reset` added to every model's prompt."""
    # The views are updated by field and not by role, since `opsd probe` gives the student's role a second view.
    return replace(
        example,
        student=view_with_opening(example.student, example, opening),
        teacher=view_with_opening(example.teacher, example, opening),
        others={role: view_with_opening(view, example, opening) for role, view in example.others.items()},
    )


def view_with_opening(view: View, example: Example, opening: Observation | None) -> View:
    """Return one model's view of an example, with the observation from `reset` inserted into its last message.

    As in TRL, the opening directly follows the text of the student's prompt. A teacher's message often goes on after
    that text, with a hint, and the opening then comes before the hint. In a message without that text, it comes last.
    """
    if opening is None:
        return view
    *earlier_messages, last_message = view.messages
    student_message = example.student.messages[-1]
    if last_message == student_message:
        parts_before: _Parts = last_message.parts
        parts_after: _Parts = ()
    else:
        parts_before, parts_after = _split_after(last_message.parts, _last_text(student_message))

    opening_parts: list[str | Slot] = []
    for message in opening.messages:
        opening_parts += message.parts
    new_message = replace(last_message, parts=_merge_texts([*parts_before, *opening_parts, *parts_after]))

    # The images must stay in the order of their slots.
    slots_after = Message(last_message.role, parts_after).slots
    num_images_after = sum(slot.kind == "image" for slot in slots_after)
    num_images_before = len(view.images) - num_images_after
    images = (*view.images[:num_images_before], *opening.images, *view.images[num_images_before:])

    opening_texts = tuple(part for part in _merge_texts(opening_parts) if isinstance(part, str))
    return replace(view, messages=(*earlier_messages, new_message), images=images, opening_texts=opening_texts)


def _last_text(message: Message) -> str:
    """Return the last part of a message that is text, or an empty string if it has only media."""
    for part in reversed(message.parts):
        if isinstance(part, str):
            return part
    return ""


def _split_after(parts: _Parts, text: str) -> tuple[_Parts, _Parts]:
    """Split a message's parts right after the first occurrence of `text`, or at the end if it is absent or blank."""
    if not text.strip():
        return parts, ()
    for index, part in enumerate(parts):
        if isinstance(part, str) and text in part:
            end = part.index(text) + len(text)
            parts_before = (*parts[:index], part[:end])
            parts_after = (part[end:], *parts[index + 1 :])
            return parts_before, parts_after
    return parts, ()


def _merge_texts(parts: list[str | Slot]) -> _Parts:
    """Join adjacent text parts and drop empty ones, since a chat template may put a separator between two parts.

    If nothing is left, the result is a single empty text.
    """
    merged: list[str | Slot] = []
    for part in parts:
        if merged and isinstance(part, str) and isinstance(merged[-1], str):
            merged[-1] += part
        elif part != "":
            merged.append(part)
    return tuple(merged) or ("",)
