"""Adds the config's privileged context, a template and a crop, to the teacher's view of each example."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cache

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

from opsd.config.models import TeacherSettings
from opsd.data.messages import with_question, with_slots
from opsd.data.rows import blame
from opsd.errors import UserError
from opsd.types import Box, Example, ImageSource, View


def add_privilege(example: Example, settings: TeacherSettings) -> Example:
    """A row's own `teacher_prompt` and `teacher_images` come before the template and the crop."""
    if settings.prompt_template is None and settings.crop is None:
        return example
    messages, images, videos = example.teacher.messages, example.teacher.images, example.teacher.videos
    with blame(example.origin):
        if settings.prompt_template is not None and "teacher_prompt" not in example.fields:
            messages = with_question(messages, _render(compile_template(settings.prompt_template), example))
        if settings.crop is not None and images and "teacher_images" not in example.fields:
            crop = ImageSource(images[0].path, _bbox(example, settings.bbox_scale), settings.bbox_scale)
            images = (crop,) if settings.crop == "alone" else (*images, crop)
    return replace(example, teacher=View(with_slots(messages, len(images), len(videos)), images, videos))


def overridden_settings(example: Example, settings: TeacherSettings) -> Iterator[str]:
    if settings.prompt_template is not None and "teacher_prompt" in example.fields:
        yield "keep their own teacher_prompt over teacher.prompt_template"
    if settings.crop is not None and "teacher_images" in example.fields:
        yield "keep their own teacher_images over teacher.crop"


@cache
def compile_template(source: str) -> jinja2.Template:
    try:
        return ImmutableSandboxedEnvironment(undefined=jinja2.StrictUndefined).from_string(source)
    except jinja2.TemplateSyntaxError as error:
        raise UserError(f"teacher.prompt_template, line {error.lineno}: {error.message}") from None


def _render(template: jinja2.Template, example: Example) -> str:
    try:
        text = template.render({**example.fields, "prompt": example.student.messages[-1].text})
    except (jinja2.TemplateError, ArithmeticError, LookupError, TypeError, ValueError) as error:
        fields = ", ".join(example.fields)
        raise UserError(f"teacher.prompt_template fails: {error} (the row's fields: {fields})") from None
    if not text.strip():
        raise UserError("teacher.prompt_template gives an empty prompt")
    return text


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
