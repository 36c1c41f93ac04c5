"""The control: each teacher is given another row's privilege. If that teaches as well, the content did not matter."""

from dataclasses import replace
from typing import TypeVar

import numpy as np

from opsd.config import TeacherSettings
from opsd.data import plain_name, question_of, with_slots
from opsd.plugins import TEACHER
from opsd.teacher.context import Context
from opsd.teacher.privilege import add_privilege, takes_rows_privilege
from opsd.types import ColumnRole, Example, Message

T = TypeVar("T")

_SHOWN_TO_THE_STUDENT = (ColumnRole.PROMPT, ColumnRole.TEMPLATE, ColumnRole.OPTIONS, ColumnRole.SYSTEM)


def choose_donors(count: int, seed: int) -> np.ndarray:
    """One cycle through all rows, so that none keeps its own."""
    order = np.random.default_rng([seed, count, 0, 2]).permutation(count)
    return np.roll(order, 1)[np.argsort(order)]


def with_privilege_of(
    donor: Example, example: Example, settings: TeacherSettings, role: str = TEACHER, context: Context | None = None
) -> Example:
    """Both come without privilege. The question and the student's media stay those of `example`."""
    own, lender = example.student, add_privilege(donor, settings, role, context)
    if context or ("teacher_prompt" in donor.fields and takes_rows_privilege(settings, role)):
        theirs, ours = question_of(donor.student.messages).text, question_of(own.messages).text
        messages = tuple(_replace_text(message, theirs, ours) for message in lender.teacher.messages)
    else:
        seen = [key for key, role in example.roles.items() if role in _SHOWN_TO_THE_STUDENT]
        asked = {name: example.fields[key] for key in seen for name in (key, plain_name(key))}
        hybrid = replace(example, teacher=own, fields={**donor.fields, **asked})
        messages = add_privilege(hybrid, settings.model_copy(update={"crop": None}), role).teacher.messages
    images = _lent(own.images, donor.student.images, lender.teacher.images)
    videos = _lent(own.videos, donor.student.videos, lender.teacher.videos)
    messages = with_slots(messages, len(images), len(videos))
    return replace(example, teacher=replace(example.teacher, messages=messages, images=images, videos=videos))


def _lent(own: tuple[T, ...], donors: tuple[T, ...], shown: tuple[T, ...]) -> tuple[T, ...]:
    extra = tuple(medium for medium in shown if medium not in donors)
    return (own if len(extra) < len(shown) or not donors else ()) + extra


def _replace_text(message: Message, old: str, new: str) -> Message:
    parts = (part.replace(old, new) if old and isinstance(part, str) else part for part in message.parts)
    return replace(message, parts=tuple(parts))
