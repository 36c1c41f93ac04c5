"""A teacher's privilege: the information that it is shown and the student is not, such as a gold answer or a crop.

Privilege comes from a row's `teacher_prompt` and `teacher_images` columns, or from the teacher's settings.
"""

import math
from collections.abc import Iterator
from dataclasses import replace

from opsd.config import TeacherSettings
from opsd.data import Template, compile_template, last_user_turn, with_extra_image, with_slots, with_system_prompt
from opsd.errors import UserError, blame
from opsd.plugins import TEACHER
from opsd.teacher.context import ContextPlugin
from opsd.types import Box, Example, ImageSource, View


def add_privilege(
    example: Example, settings: TeacherSettings, role: str = TEACHER, context: ContextPlugin | None = None
) -> Example:
    """Return the example with its `teacher` field set to the view of the teacher with these settings.

    The teacher's prompt template is applied first, then its crop, then its context. Where the row's `teacher_prompt`
    and `teacher_images` apply, they take precedence over the template and the crop.
    """
    if not _has_privilege_settings(settings):
        return example
    row_fields = example.fields if uses_teacher_columns(settings, role) else {}
    view = example.teacher if row_fields else example.student
    messages = view.messages
    images = view.images

    with blame(example.origin):
        template = compile_teacher_template(settings, role)
        if template and "teacher_prompt" not in row_fields:
            messages = template.render_question(
                messages, example.fields, last_user_turn(example.student.messages), example.roles
            )

        if settings.crop is not None and images and "teacher_images" not in row_fields:
            box = _validated_bbox(example, settings.bbox_scale, role)
            crop = ImageSource(images[0].path, box, settings.bbox_scale)
            if settings.crop == "alone":
                images = (crop,)
            else:
                images = (*images, crop)
                messages = with_extra_image(messages)

    view = replace(view, messages=with_slots(messages, len(images), len(view.videos)), images=images)
    if context:
        view = context.view_for_row(example, view)
    return replace(example, teacher=view)


def with_fixed_privilege(view: View, student: View, settings: TeacherSettings) -> View:
    """Add the parts of a teacher's view that are the same for every row: its system prompt and its response prefix.

    A start of the reply in the row's `teacher_prompt` takes precedence over the `response_prefix` setting. It is
    detected by the teacher's `prefill` differing from that of `student`, the student's view.
    """
    if settings.system_prompt:
        view = replace(view, messages=with_system_prompt(view.messages, settings.system_prompt))
    if settings.response_prefix is not None and view.prefill == student.prefill:
        view = replace(view, prefill=settings.response_prefix)
    return view


def uses_teacher_columns(settings: TeacherSettings, role: str) -> bool:
    """Return whether a row's `teacher_prompt` and `teacher_images` apply to a teacher.

    For `teacher`, only a context replaces them. For a teacher under `teachers`, so does a template or a crop.
    """
    if role == TEACHER:
        return not settings.context
    return not _has_privilege_settings(settings)


def compile_teacher_template(settings: TeacherSettings, role: str) -> Template | None:
    """Compile a teacher's `prompt_template`, or return None if it has none."""
    if not settings.prompt_template:
        return None
    return compile_template(settings.prompt_template, f"{role}.prompt_template")


def overridden_settings(example: Example, settings: TeacherSettings) -> Iterator[str]:
    """Yield a phrase for each conflict between a row's teacher columns and the `teacher` settings, saying which wins.

    Each phrase continues a warning whose subject is the affected rows.
    """
    if settings.context is not None:
        if "teacher_prompt" in example.fields or "teacher_images" in example.fields:
            yield "have a teacher_prompt or teacher_images, which teacher.context takes the place of"
        return
    if settings.prompt_template is not None and "teacher_prompt" in example.fields:
        yield "keep their own teacher_prompt over teacher.prompt_template"
    if settings.crop is not None and "teacher_images" in example.fields:
        yield "keep their own teacher_images over teacher.crop"
    if settings.response_prefix not in (None, example.teacher.prefill):
        yield "keep the start of a reply in their teacher_prompt over teacher.response_prefix"


def _has_privilege_settings(settings: TeacherSettings) -> bool:
    """Return whether a teacher's settings add privilege that depends on the row: a template, a crop or a context."""
    return bool(settings.prompt_template or settings.crop or settings.context)


def _validated_bbox(example: Example, scale: float | None, role: str) -> Box:
    """Return the row's `bbox` as (left, top, right, bottom), or raise a `UserError` if it is missing or malformed.

    `scale` is the teacher's `bbox_scale`, which must be 1 for a box that is given in fractions of the image.
    """
    box = example.fields.get("bbox")
    if box is None:
        raise UserError(f"{role}.crop is set, but the row has no `bbox`")
    if not _is_valid_box(box):
        raise UserError(f"`bbox` should be [left, top, right, bottom] with left < right and top < bottom; got {box!r}")
    if scale != 1 and max(box) <= 1:
        raise UserError(f"`bbox` {box} looks like fractions of the image; set {role}.bbox_scale to 1")
    left, top, right, bottom = box
    return left, top, right, bottom


def _is_valid_box(box: object) -> bool:
    """Return whether a value is a list of four finite numbers with left < right and top < bottom."""
    if not isinstance(box, list):
        return False
    are_numbers = all(type(edge) in (int, float) and math.isfinite(edge) for edge in box)
    if not are_numbers or len(box) != 4:
        return False
    left, top, right, bottom = box
    return left < right and top < bottom
