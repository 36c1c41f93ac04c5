"""`opsd convert`: prints any data file as native rows. It loads no model, and opens no image."""

import base64
import json
import logging
import sys
from pathlib import Path
from typing import Any

from opsd.config.data import DataSettings
from opsd.data.messages import as_chat
from opsd.data.source import Source
from opsd.errors import UserError, as_plain_text
from opsd.types import Example, ImageSlot, VideoSlot, View


def convert(settings: DataSettings) -> None:
    logging.basicConfig(format="warning: %(message)s")
    source = Source(settings.train[0], "opsd convert", settings, fetch=lambda url: url)
    bad = 0
    for index in range(len(source)):
        try:
            for example in source.examples(index):
                line = json.dumps(_native_row(example), ensure_ascii=False, default=_as_text) + "\n"
                sys.stdout.buffer.write(line.encode(errors="backslashreplace"))
        except UserError as error:
            print(as_plain_text(str(error)), file=sys.stderr)
            bad += 1
    sys.stdout.flush()
    if bad:
        raise UserError(f"{bad} of {len(source)} rows are bad, and were not printed.")


def _native_row(example: Example) -> dict[str, Any]:
    row: dict[str, Any] = {"id": example.id, "prompt": _prompt(example.student)}
    row["images"] = [image.path for image in example.student.images]
    if example.student.videos:
        row["videos"] = [video.content for video in example.student.videos]
    if example.answers:
        row["answer"] = example.answers[0] if len(example.answers) == 1 else example.answers
    if "teacher_prompt" in example.fields:
        row["teacher_prompt"] = _prompt(example.teacher)
    return row | {key: value for key, value in example.fields.items() if key not in (*row, "videos", "answer")}


def _prompt(view: View) -> str | list[dict[str, Any]]:
    """A string wherever that means the same."""
    usual = (ImageSlot(),) * len(view.images) + (VideoSlot(),) * len(view.videos)
    (first, *later) = view.messages
    return first.text if not later and first.parts == (*usual, first.text) else as_chat(view.messages)


def _as_text(value: Any) -> str:
    if isinstance(value, bytes):
        return "data:;base64," + base64.b64encode(value).decode()
    return str(value.absolute() if isinstance(value, Path) else value)
