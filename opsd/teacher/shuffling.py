"""The control experiment `shuffle_privilege`, which shows a teacher the privilege of another row, the donor.

If the student learns just as well from that, the content of the privilege did not matter.
"""

from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from opsd.config import TeacherSettings
from opsd.data import last_user_turn, plain_name, with_slots
from opsd.plugins import TEACHER
from opsd.teacher.context import ContextPlugin
from opsd.teacher.privilege import add_privilege, uses_teacher_columns
from opsd.types import ColumnRole, Example, Message

T = TypeVar("T")

_STUDENT_COLUMN_ROLES = (ColumnRole.PROMPT, ColumnRole.TEMPLATE, ColumnRole.OPTIONS, ColumnRole.SYSTEM)


def choose_donors(count: int, seed: int) -> np.ndarray:
    """Return, for each of `count` rows, the index of the row whose privilege it gets.

    The rows form one random cycle, so no row is its own donor unless it is the only one.
    """
    cycle = np.random.default_rng([seed, count, 0, 2]).permutation(count)
    predecessors = np.roll(cycle, 1)
    return predecessors[np.argsort(cycle)]


def with_privilege_of(
    donor: Example,
    example: Example,
    settings: TeacherSettings,
    role: str = TEACHER,
    context: ContextPlugin | None = None,
) -> Example:
    """Return `example` with a teacher view that has its question and media, but the privilege of `donor`.

    Privilege is what only the teacher is shown, such as a gold answer. Neither example may have had it added yet.
    """
    student_view = example.student
    donor_teacher_view = add_privilege(donor, settings, role, context).teacher

    if context or ("teacher_prompt" in donor.fields and uses_teacher_columns(settings, role)):
        # The teacher's prompt is free text, so the donor's question in it is replaced by this example's.
        donor_question = last_user_turn(donor.student.messages).text
        question = last_user_turn(student_view.messages).text
        messages = tuple(_replace_text(message, donor_question, question) for message in donor_teacher_view.messages)
    else:
        # Any template is filled from the donor's columns, except for those that the student is shown.
        mixed_fields = {**donor.fields, **_fields_shown_to_student(example)}
        mixed_example = replace(example, teacher=student_view, fields=mixed_fields)
        settings_without_crop = settings.model_copy(update={"crop": None})
        messages = add_privilege(mixed_example, settings_without_crop, role).teacher.messages

    images = _with_donor_media(student_view.images, donor.student.images, donor_teacher_view.images)
    videos = _with_donor_media(student_view.videos, donor.student.videos, donor_teacher_view.videos)
    messages = with_slots(messages, len(images), len(videos))
    teacher_view = replace(example.teacher, messages=messages, images=images, videos=videos)
    return replace(example, teacher=teacher_view)


def _fields_shown_to_student(example: Example) -> dict[str, Any]:
    """Return the columns that went into the student's prompt, each under both its written and its normalized name."""
    fields = {}
    for column, column_role in example.roles.items():
        if column_role in _STUDENT_COLUMN_ROLES:
            fields[column] = example.fields[column]
            fields[plain_name(column)] = example.fields[column]
    return fields


def _with_donor_media(
    student_media: tuple[T, ...], donor_student_media: tuple[T, ...], donor_teacher_media: tuple[T, ...]
) -> tuple[T, ...]:
    """Return a shuffled teacher's images or videos: the student's, then those that only the donor's teacher is shown.

    If the donor's teacher is shown none of its student's media, as with `crop: alone`, the student's are left out.
    """
    privileged_media = tuple(medium for medium in donor_teacher_media if medium not in donor_student_media)
    shares_student_media = len(privileged_media) < len(donor_teacher_media)
    if donor_student_media and not shares_student_media:
        return privileged_media
    return student_media + privileged_media


def _replace_text(message: Message, old: str, new: str) -> Message:
    """Return a message with `old` replaced by `new` in all of its text. An empty `old` replaces nothing."""
    if not old:
        return message
    parts = tuple(part.replace(old, new) if isinstance(part, str) else part for part in message.parts)
    return replace(message, parts=parts)
