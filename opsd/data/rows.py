"""Turns a native row, whose media have been found, into examples."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from opsd.config.data import DataSettings
from opsd.data.messages import count_slots, parse_prompt, parse_turns, with_instruction, with_slots
from opsd.data.turns import LastQuestion
from opsd.errors import UserError
from opsd.types import Example, ImageSlot, ImageSource, Message, VideoSlot, VideoSource, View


@contextmanager
def blame(origin: str) -> Iterator[None]:
    """Puts a row's file and line in front of any `UserError` raised inside."""
    try:
        yield
    except UserError as error:
        raise UserError(f"{origin}: {error}") from None


def parse_row(row: Mapping[str, Any], origin: str, source: str, settings: DataSettings) -> list[Example]:
    """One example, or under `data.turns: all` one for each reply of the conversation."""
    if not isinstance(row["id"], str | int):
        raise UserError("`id` should be a string or a whole number")
    images, videos = _media(row, "", settings)
    student = View(
        parse_prompt(row["prompt"], "prompt", len(images or ()), len(videos or ())), images or (), videos or ()
    )
    last = Example(row["id"], origin, student, _teacher_view(row, student, settings), _answers(row), row, source)
    examples = [*_earlier_examples(last, settings), last] if settings.turns == "all" else [last]
    if settings.instruction:
        examples = [_instructed(example, settings.instruction) for example in examples]
    return examples


def _media(
    row: Mapping[str, Any], prefix: str, settings: DataSettings
) -> tuple[tuple[ImageSource, ...] | None, tuple[VideoSource, ...] | None]:
    """None for a kind that the row does not give."""
    images, videos = row.get(f"{prefix}images"), row.get(f"{prefix}videos")
    if videos is not None:
        clips = (tuple(video) if isinstance(video, list) else video for video in videos)
        videos = tuple(VideoSource(clip, settings.video_fps, settings.max_frames) for clip in clips)
    return None if images is None else tuple(map(ImageSource, images)), videos


def _teacher_view(row: Mapping[str, Any], student: View, settings: DataSettings) -> View:
    images, videos = _media(row, "teacher_", settings)
    images, videos = student.images if images is None else images, student.videos if videos is None else videos
    messages = student.messages
    if (told := row.get("teacher_prompt")) is not None:
        if isinstance(told, LastQuestion) and len(messages) > 1:
            messages = (*messages[:-1], *parse_turns(told))
        else:
            messages = parse_prompt(told, "teacher_prompt", len(images), len(videos))
    return View(with_slots(messages, len(images), len(videos)), images, videos)


def _earlier_examples(last: Example, settings: DataSettings) -> Iterator[Example]:
    """Each sees the media shown so far. A `teacher_prompt` is about the last question, so it is not theirs."""
    messages = last.student.messages
    ends = [
        end for end in range(1, len(messages)) if (messages[end - 1].role, messages[end].role) == ("user", "assistant")
    ]
    for turn, end in enumerate(ends, start=1):
        student = _shown_in(messages[:end], last.student)
        fields = {key: value for key, value in last.fields.items() if key != "teacher_prompt"}
        fields |= {"id": f"{last.id}/{turn}", "answer": messages[end].text}
        teacher = _teacher_view(fields, student, settings)
        yield Example(fields["id"], last.origin, student, teacher, _answers(fields), fields, last.source)


def _shown_in(messages: Sequence[Message], view: View) -> View:
    images, videos = count_slots(messages, ImageSlot()), count_slots(messages, VideoSlot())
    return View(tuple(messages), view.images[:images], view.videos[:videos])


def _instructed(example: Example, instruction: str) -> Example:
    student, teacher = (
        replace(view, messages=with_instruction(view.messages, instruction))
        for view in (example.student, example.teacher)
    )
    return replace(example, student=student, teacher=teacher)


def _answers(row: Mapping[str, Any]) -> tuple[str, ...]:
    answers = row.get("answer", [])
    answers = answers if isinstance(answers, list) else [answers]
    if not all(isinstance(answer, str | int | float) for answer in answers):
        raise UserError("`answer` should be a string, a number, or a list of accepted answers")
    # A table's column of numbers turns 2020 into 2020.0.
    texts = (str(answer).removesuffix(".0") if isinstance(answer, float) else str(answer) for answer in answers)
    return tuple(text for text in texts if text.strip())
