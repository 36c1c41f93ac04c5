"""What makes two runs' examples the same question, whatever file, template or instruction each run reads it with."""

import hashlib
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from opsd.data.columns import as_text
from opsd.data.messages import parse_turns, split_at_markers
from opsd.data.names import PROMPT_KEYS, plain_name
from opsd.data.templates import question_of
from opsd.errors import as_user_error
from opsd.types import ColumnRole, Example, ImageSource


@dataclass(frozen=True)
class Question:
    key: str  # a digest of the row's question, options, answers and media. Runs store it, so it must not change.
    text: str  # the last user turn, as the student read it
    answers: tuple[str, ...]
    images: tuple[str, ...]  # the paths of those that are files


def question_in(example: Example) -> Question:
    view = example.student
    parts = (part for text in _own_words(example) for part in split_at_markers(text) if isinstance(part, str))
    digest = hashlib.sha256(json.dumps([" ".join(parts).split(), example.options, example.answers]).encode())
    with as_user_error("its media cannot be read", OSError):
        for medium in view.media:
            for content in _contents(medium.path if isinstance(medium, ImageSource) else medium.content):
                digest.update(content)
    images = tuple(str(image.path.absolute()) for image in view.images if isinstance(image.path, Path))
    return Question(digest.hexdigest()[:16], question_of(view.messages).text, example.answers, images)


def _own_words(example: Example) -> list[str]:
    """The user's turns as the row has them. Where a template builds the prompt, the column that is its question."""
    turns = [message.text for message in parse_turns(example.fields["prompt"], False) if message.role == "user"]
    if any(turns):
        return turns
    read = {plain_name(column) for column, role in example.roles.items() if role == ColumnRole.TEMPLATE}
    values = {plain_name(column): value for column, value in example.fields.items() if plain_name(column) in read}
    chosen = [key for key in PROMPT_KEYS if key in values][:1] or sorted(values)
    return [as_text(values[key]) for key in chosen]


def _contents(medium: Path | bytes | tuple[Path | bytes, ...]) -> Iterator[bytes]:
    if isinstance(medium, bytes):
        yield medium
    elif isinstance(medium, Path) and not medium.is_dir():
        yield medium.read_bytes()
    else:
        for frame in sorted(medium.iterdir()) if isinstance(medium, Path) else medium:
            yield from _contents(frame)
