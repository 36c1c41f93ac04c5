"""Adds what an environment's `reset` returns to the prompts of a row."""

from dataclasses import replace

from opsd.types import Example, Message, Observation, Slot, View


def with_opening(example: Example, opening: Observation | None) -> Example:
    """Return the example with the opening in every model's view."""
    # Not by role, since the probe gives the student a second view under its own.
    return replace(
        example,
        student=view_with_opening(example.student, example, opening),
        teacher=view_with_opening(example.teacher, example, opening),
        others={role: view_with_opening(view, example, opening) for role, view in example.others.items()},
    )


def view_with_opening(view: View, example: Example, opening: Observation | None) -> View:
    """Return one of an example's views with the opening in its last message.

    It follows the student's words directly, as in TRL. A teacher's message often goes on after those, with a hint, and
    the opening then comes before that. In one that lacks them, it comes last.
    """
    if opening is None:
        return view
    *earlier, last = view.messages
    students_words = next((part for part in reversed(example.student.messages[-1].parts) if isinstance(part, str)), "")
    is_students = last == example.student.messages[-1]
    before, after = _cut_behind(last.parts, "" if is_students else students_words)
    added = [part for message in opening.messages for part in message.parts]
    opened = replace(last, parts=_merged([*before, *added, *after]))

    earlier_images = len(view.images) - sum(slot.kind == "image" for slot in Message(last.role, after).slots)
    images = (*view.images[:earlier_images], *opening.images, *view.images[earlier_images:])
    texts = tuple(part for part in _merged(added) if isinstance(part, str))
    return replace(view, messages=(*earlier, opened), images=images, opening_texts=texts)


def _cut_behind(parts: tuple[str | Slot, ...], words: str) -> tuple[tuple[str | Slot, ...], tuple[str | Slot, ...]]:
    """Cut a message's parts behind the first place that has these words, or else at their end."""
    for index, part in enumerate(parts):
        if words.strip() and isinstance(part, str) and words in part:
            end = part.index(words) + len(words)
            return (*parts[:index], part[:end]), (part[end:], *parts[index + 1 :])
    return parts, ()


def _merged(parts: list[str | Slot]) -> tuple[str | Slot, ...]:
    """Join neighbouring texts, since a template may put something between two parts."""
    merged: list[str | Slot] = []
    for part in parts:
        if merged and isinstance(part, str) and isinstance(merged[-1], str):
            merged[-1] += part
        elif part != "":
            merged.append(part)
    return tuple(merged) or ("",)
