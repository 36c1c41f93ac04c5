"""Construction of examples from a native row whose media have been located.

An example has a `View` for the student and one for the teacher: the messages and media that each model is shown.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import date
from decimal import Decimal
from typing import Any

from opsd.config import DataSettings
from opsd.data.answer_columns import full_reply_text, reply_as_answer
from opsd.data.chats.normal_form import parse_reply, parse_turns
from opsd.data.chats.turns import LastQuestion, Turn, has_more_than_text, reply_text
from opsd.data.columns import as_text
from opsd.data.images import load_image
from opsd.data.layouts import NativeRow
from opsd.data.messages import (
    count_slots,
    last_question_index,
    text_with_slots,
    validate_prompt,
    with_instruction,
    with_markers_as_slots,
    with_numbered_images,
    with_slots,
)
from opsd.data.options import Letter, format_options, question_lists_options
from opsd.data.templates import Template, last_user_turn
from opsd.errors import UserError
from opsd.plugins import Row
from opsd.types import ColumnRole, Example, ImageSlot, ImageSource, Message, VideoSlot, VideoSource, View


def build_examples(
    row: NativeRow, origin: str, source: str, settings: DataSettings, template: Template | None
) -> list[Example]:
    """Build a row's example, preceded under `data.turns: all` by one for each earlier reply in its conversation.

    Args:
        row: A native row with its `id`, its `answer` and its located media among its fields.
        origin: The row's file and line, for error messages.
        source: The name of the row's source.
        template: The compiled `data.prompt_template`, if there is one.
    """
    fields = row.fields
    if not isinstance(fields["id"], str | int):
        raise UserError("`id` should be a string or a whole number")

    options = row.options.texts if row.options else ()
    student = _student_view(row, options, settings, template)
    teacher = _teacher_view(fields, student, options, settings)
    teacher = replace(teacher, prefill=row.teacher_prefill or student.prefill)

    answers = _accepted_answers(fields)
    if row.options:
        answers = row.options.with_texts(answers)
    # A worked reply, or several letters, is not graded as a single choice.
    if answers and not isinstance(fields["answer"], Letter):
        options = ()
    demonstration = _demonstration(row.reply, answers)

    example = Example(
        fields["id"], origin, student, teacher, answers, fields, source, options, demonstration, row.roles
    )
    examples = [example]
    if settings.turns == "all":
        examples = [*_earlier_examples(example, settings), example]
    if settings.instruction:
        examples = [_add_instruction(example, settings.instruction) for example in examples]
    return examples


def as_row(example: Example, view: View) -> Row:
    """Return an example as the `Row` that plug-ins get, with the question of `view` and its images, loaded lazily."""
    question = text_with_slots(last_user_turn(view.messages).parts)
    return Row(example.fields, question, lambda: [load_image(image) for image in view.images])


def _student_view(row: NativeRow, options: Sequence[str], settings: DataSettings, template: Template | None) -> View:
    """Build what the student is shown: the row's prompt after the template, with its options, media and tools."""
    images = _image_sources(row.fields, "images") or ()
    videos = _video_sources(row.fields, "videos", settings) or ()
    messages = parse_turns(row.fields["prompt"], settings.media_markers)
    if template:
        messages = template.render_question(messages, row.fields, last_user_turn(messages), row.roles)
        if settings.media_markers:
            messages = with_markers_as_slots(messages)
        option_columns = [key for key, role in row.roles.items() if role == ColumnRole.OPTIONS]
        if any(template.uses_column(column) for column in ["options", *option_columns]):
            options = ()  # the template lists them in its own way

    view = _validated_view(_with_options(messages, options), "prompt", images, videos, settings, row.may_be_empty)
    prefill = row.prefill or settings.response_prefix or ""
    tools = json.dumps(row.tools, default=str) if row.tools else ""
    return replace(view, prefill=prefill, tools=tools)


def _teacher_view(fields: Mapping[str, Any], student: View, options: Sequence[str], settings: DataSettings) -> View:
    """Build what the teacher is shown: the student's view, with the row's privileged context in place.

    Each of `teacher_prompt`, `teacher_images` and `teacher_videos` that the row has replaces the student's counterpart.
    """
    images = _image_sources(fields, "teacher_images")
    if images is None:
        images = student.images
    videos = _video_sources(fields, "teacher_videos", settings)
    if videos is None:
        videos = student.videos

    messages = student.messages
    teacher_prompt = fields.get("teacher_prompt")
    if teacher_prompt is not None:
        teacher_messages = _with_options(parse_turns(teacher_prompt, settings.media_markers), options)
        replaces_whole_prompt = not isinstance(teacher_prompt, LastQuestion) or len(messages) == 1
        if replaces_whole_prompt:
            view = _validated_view(teacher_messages, "teacher_prompt", images, videos, settings)
            return replace(view, tools=student.tools)
        index = last_question_index(messages)
        messages = (*messages[:index], *teacher_messages, *messages[index + 1 :])
    return replace(student, messages=with_slots(messages, len(images), len(videos)), images=images, videos=videos)


def _validated_view(
    messages: Sequence[Message],
    field: str,
    images: tuple[ImageSource, ...],
    videos: tuple[VideoSource, ...],
    settings: DataSettings,
    may_be_empty: bool = False,
) -> View:
    """Validate a prompt, and return it as a `View` with one slot for each image and video.

    Numbered markers such as `<image 2>` reorder the images to match the text. `field` names the prompt in errors.
    """
    if settings.media_markers and images:
        messages, image_order = with_numbered_images(messages, len(images))
        images = tuple(images[index] for index in image_order)
    return View(validate_prompt(messages, field, len(images), len(videos), may_be_empty), images, videos)


def _with_options(messages: Sequence[Message], options: Sequence[str]) -> Sequence[Message]:
    """Append the lettered multiple-choice options to the last question, unless it already lists them."""
    if not options or question_lists_options(options, last_user_turn(messages).text):
        return messages
    return with_instruction(messages, format_options(options))


def _image_sources(fields: Mapping[str, Any], field: str) -> tuple[ImageSource, ...] | None:
    """Return the images in a row's `field`, or `None` if the row lacks the field, which differs from an empty list."""
    images = fields.get(field)
    if images is None:
        return None
    return tuple(ImageSource(image) for image in images)


def _video_sources(fields: Mapping[str, Any], field: str, settings: DataSettings) -> tuple[VideoSource, ...] | None:
    """Return the videos in a row's `field` with the settings for sampling frames, or `None` if it lacks the field."""
    videos = fields.get(field)
    if videos is None:
        return None
    contents = [tuple(video) if isinstance(video, list) else video for video in videos]
    return tuple(VideoSource(content, settings.video_fps, settings.max_frames) for content in contents)


def _earlier_examples(example: Example, settings: DataSettings) -> Iterator[Example]:
    """Yield an example for each reply inside the prompt of `example`, with the turns before that reply as its prompt.

    The reply is its gold answer and its demonstration, and it has only the media shown so far. The row's
    `teacher_prompt` is about the last question, so it does not apply.
    """
    messages = example.student.messages
    reply_indices = [
        index
        for index in range(1, len(messages))
        if messages[index - 1].role in ("user", "tool") and messages[index].role == "assistant"
    ]
    for number, reply_index in enumerate(reply_indices, start=1):
        reply = example.fields["prompt"][reply_index]
        fields = {key: value for key, value in example.fields.items() if key != "teacher_prompt"}
        fields["id"] = f"{example.id}/{number}"
        fields["answer"] = reply_as_answer(reply)
        if "response" in fields or has_more_than_text(reply):
            fields["response"] = full_reply_text(reply)

        student = _view_before(example.student, reply_index)
        student = replace(student, prefill=settings.response_prefix or "")
        answers = _accepted_answers(fields)
        yield replace(
            example,
            id=fields["id"],
            student=student,
            teacher=_teacher_view(fields, student, (), settings),
            answers=answers,
            fields=fields,
            options=(),
            demonstration=_demonstration(reply if has_more_than_text(reply) else None, answers),
        )


def _demonstration(reply: Turn | None, answers: Sequence[str]) -> Message | None:
    """Return the message that `sft` trains on: the row's `reply`, or else its first gold answer, or else `None`.

    `reply` is given only if it has a thought or tool calls. One that is only a thought gets the answer as its text.
    """
    if reply is None:
        return parse_reply(answers[0]) if answers else None
    text = reply_text(reply)
    if answers and not text.strip() and "tool_calls" not in reply:
        text = answers[0]
    return parse_turns([reply | {"content": text}], markers=False)[0]


def _view_before(view: View, end: int) -> View:
    """Return a view of only the messages before index `end`, with the images and videos that those show."""
    messages = view.messages[:end]
    image_count = count_slots(messages, ImageSlot())
    video_count = count_slots(messages, VideoSlot())
    return View(messages, view.images[:image_count], view.videos[:video_count], tools=view.tools)


def _add_instruction(example: Example, instruction: str) -> Example:
    """Return an example with `instruction` appended to the last question of the student and of the teacher."""
    student = replace(example.student, messages=with_instruction(example.student.messages, instruction))
    teacher = replace(example.teacher, messages=with_instruction(example.teacher.messages, instruction))
    return replace(example, student=student, teacher=teacher)


def _accepted_answers(fields: Mapping[str, Any]) -> tuple[str, ...]:
    """Return a row's non-blank gold answers as strings, or raise a `UserError` if one is of another type."""
    answers = fields.get("answer", [])
    if not isinstance(answers, list):
        answers = [answers]
    if not all(isinstance(answer, str | int | float | Decimal | date) for answer in answers):
        raise UserError("`answer` should be a string, a number, or a list of accepted answers")
    texts = [as_text(answer) for answer in answers]
    return tuple(text for text in texts if text.strip())
