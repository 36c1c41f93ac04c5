"""Adds the config's privileged context, a template and a crop, to the teacher's view of each example."""

import logging
import math
from collections.abc import Sequence
from dataclasses import replace

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

from opsd.config.schema import TeacherSettings
from opsd.data.messages import with_question, with_slots
from opsd.data.rows import blame
from opsd.errors import UserError
from opsd.types import Box, Example, ImageSource, View

log = logging.getLogger(__name__)


def add_privilege(examples: Sequence[Example], settings: TeacherSettings) -> list[Example]:
    """A row's own `teacher_prompt` and `teacher_images` come before the template and the crop."""
    template = None if settings.prompt_template is None else _compile(settings.prompt_template)
    privileged = []
    for example in examples:
        messages, images = example.teacher.messages, example.teacher.images
        with blame(example.origin):
            if template is not None and not _has_own_prompt(example):
                messages = with_question(messages, _render(template, example))
            if settings.crop is not None and images and not _has_own_images(example):
                crop = ImageSource(images[0].path, _bbox(example, settings.bbox_scale), settings.bbox_scale)
                images = (crop,) if settings.crop == "alone" else (*images, crop)
        privileged.append(replace(example, teacher=View(with_slots(messages, len(images)), images)))

    if template is not None and (count := sum(map(_has_own_prompt, examples))):
        log.warning(f"{count} of {len(examples)} rows keep their own teacher_prompt over teacher.prompt_template.")
    if settings.crop is not None and (count := sum(map(_has_own_images, examples))):
        log.warning(f"{count} of {len(examples)} rows keep their own teacher_images over teacher.crop.")
    return privileged


def _has_own_prompt(example: Example) -> bool:
    return "teacher_prompt" in example.fields


def _has_own_images(example: Example) -> bool:
    return "teacher_images" in example.fields or "teacher_image" in example.fields


def _compile(source: str) -> jinja2.Template:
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
