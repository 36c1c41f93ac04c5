"""Reads native JSONL rows into examples."""

import codecs
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from opsd.data.messages import parse_prompt, with_slots
from opsd.errors import UserError, nearest_hint
from opsd.types import Example, ImageSource, View

_NATIVE_FIELDS = ("id", "prompt", "image", "images", "answer", "teacher_prompt", "teacher_image", "teacher_images")


@contextmanager
def blame(origin: str) -> Iterator[None]:
    """Puts a row's file and line in front of any `UserError` raised inside."""
    try:
        yield
    except UserError as error:
        raise UserError(f"{origin}: {error}") from None


def read_examples(path: Path, setting: str, media_root: Path | None = None) -> list[Example]:
    """`setting` is the key that named the file. Image paths start at `media_root`, or else the file's folder."""
    examples = []
    for number, line in enumerate(_read_lines(path, setting), start=1):
        if line.strip():
            with blame(f"{path}, line {number}"):
                examples.append(_parse_row(_decode(line), path, number, media_root or path.parent))
    if not examples:
        raise UserError(f"{setting}: {path} has no rows.")
    return examples


def _read_lines(path: Path, setting: str) -> list[str]:
    try:
        raw = path.read_bytes()
        text = raw.decode("utf-16" if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
    except OSError as error:
        raise UserError(f"{setting}: cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise UserError(f"{path}, line {line}: not UTF-8 text. {setting} takes a JSONL file.") from None
    # Not splitlines(): it also splits at U+2028 and others, which JSON strings may hold.
    return text.replace("\r\n", "\n").replace("\r", "\n").split("\n")


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    keys = [key for key, _ in pairs]
    if len(set(keys)) < len(keys):
        raise UserError(f"`{max(keys, key=keys.count)}` is given twice")
    return dict(pairs)


def _decode(line: str) -> dict[str, Any]:
    try:
        row = json.loads(line, object_pairs_hook=_unique_keys)
        json.dumps(row, ensure_ascii=False).encode()
    except UnicodeEncodeError as error:
        raise UserError(f"{error.object[error.start]!a} is half of a character, such as an emoji cut in two") from None
    except json.JSONDecodeError as error:
        raise UserError(f"not valid JSON ({error.msg}, column {error.colno}); each line holds one object") from None
    if not isinstance(row, dict):
        raise UserError(f"each line should hold one JSON object, not a {type(row).__name__}")
    # Tables exported to JSON write null where a row has no value.
    return {key: value for key, value in row.items() if value is not None}


def _parse_row(row: dict[str, Any], path: Path, number: int, media_root: Path) -> Example:
    _refuse_unread_fields(row)
    images = _parse_images(row, "images", media_root) or ()
    student = View(parse_prompt(row["prompt"], "prompt", len(images)), images)

    teacher_images = _parse_images(row, "teacher_images", media_root)
    teacher_images = images if teacher_images is None else teacher_images
    if "teacher_prompt" in row:
        teacher_messages = parse_prompt(row["teacher_prompt"], "teacher_prompt", len(teacher_images))
    else:
        teacher_messages = with_slots(student.messages, len(teacher_images))

    identifier = row.get("id", number)
    if not isinstance(identifier, str | int):
        raise UserError("`id` should be a string or a whole number")
    teacher = View(teacher_messages, teacher_images)
    return Example(identifier, f"{path}, line {number} (id {identifier})", student, teacher, _parse_answers(row), row)


def _refuse_unread_fields(row: Mapping[str, Any]) -> None:
    """Unknown fields are kept for templates, so those that were plainly meant for us are caught here."""
    for key in row:
        plain = key.strip().lower().replace(" ", "_").replace("-", "_")
        if key not in _NATIVE_FIELDS and plain in _NATIVE_FIELDS:
            raise UserError(f"unknown field `{key}`.{nearest_hint(plain, _NATIVE_FIELDS)}")
        if plain in ("video", "videos") and row[key]:
            raise UserError(f"`{key}`: video is not supported")
    if "prompt" not in row:
        raise UserError(f"the row has no `prompt` (its fields: {', '.join(row) or 'none'})")


def _parse_images(row: Mapping[str, Any], field: str, media_root: Path) -> tuple[ImageSource, ...] | None:
    """None when the row has neither `field` nor its singular."""
    given = [name for name in (field, field.removesuffix("s")) if name in row]
    if not given:
        return None
    if len(given) > 1:
        raise UserError(f"give `{given[0]}` or `{given[1]}`, not both")
    names = row[given[0]]
    names = [names] if isinstance(names, str) else names
    if not isinstance(names, list) or not all(isinstance(name, str) and name for name in names):
        raise UserError(f"`{given[0]}` should be a file path or a list of them")
    if any(name.startswith(("http://", "https://", "data:")) for name in names):
        raise UserError(f"`{given[0]}` holds a URL; images are read from files only")
    return tuple(ImageSource(media_root / name) for name in names)


def _parse_answers(row: Mapping[str, Any]) -> tuple[str, ...]:
    answers = row.get("answer", [])
    answers = answers if isinstance(answers, list) else [answers]
    if not all(isinstance(answer, str | int | float) for answer in answers):
        raise UserError("`answer` should be a string, a number, or a list of accepted answers")
    return tuple(str(answer) for answer in answers if str(answer).strip())
