"""Adds the config's privileged context, a template and a crop, to the teacher's view of each example."""

import math
from collections.abc import Iterator
from dataclasses import replace

from opsd.config import TeacherSettings
from opsd.data import Template, compile_template, question_of, with_extra_image, with_slots
from opsd.errors import UserError, blame
from opsd.types import Box, Example, ImageSource


def add_privilege(example: Example, settings: TeacherSettings) -> Example:
    """A row's own `teacher_prompt` and `teacher_images` come before the template and the crop."""
    if settings.prompt_template is None and settings.crop is None:
        return example
    messages, images, videos = example.teacher.messages, example.teacher.images, example.teacher.videos
    with blame(example.origin):
        if (template := teachers_template(settings)) and "teacher_prompt" not in example.fields:
            messages = template.ask(messages, example.fields, question_of(example.student.messages), example.roles)
        if settings.crop is not None and images and "teacher_images" not in example.fields:
            crop = ImageSource(images[0].path, _bbox(example, settings.bbox_scale), settings.bbox_scale)
            images = (crop,) if settings.crop == "alone" else (*images, crop)
            messages = messages if settings.crop == "alone" else with_extra_image(messages)
    messages = with_slots(messages, len(images), len(videos))
    return replace(example, teacher=replace(example.teacher, messages=messages, images=images))


def teachers_template(settings: TeacherSettings) -> Template | None:
    return compile_template(settings.prompt_template, "teacher.prompt_template") if settings.prompt_template else None


def overridden_settings(example: Example, settings: TeacherSettings) -> Iterator[str]:
    if settings.prompt_template is not None and "teacher_prompt" in example.fields:
        yield "keep their own teacher_prompt over teacher.prompt_template"
    if settings.crop is not None and "teacher_images" in example.fields:
        yield "keep their own teacher_images over teacher.crop"


def _bbox(example: Example, scale: float | None) -> Box:
    box = example.fields.get("bbox")
    if box is None:
        raise UserError("teacher.crop is set, but the row has no `bbox`")
    numbers = isinstance(box, list) and all(type(edge) in (int, float) and math.isfinite(edge) for edge in box)
    if not numbers or len(box) != 4 or box[0] >= box[2] or box[1] >= box[3]:
        raise UserError(f"`bbox` should be [left, top, right, bottom] with left < right and top < bottom; got {box!r}")
    if scale != 1 and max(box) <= 1:
        raise UserError(f"`bbox` {box} looks like fractions of the image; set teacher.bbox_scale to 1")
    return box[0], box[1], box[2], box[3]
