"""What makes two examples the same question, whatever file, template or instruction each is read with."""

import hashlib
import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from opsd.data.chats.normal_form import as_plain_message, parse_turns
from opsd.data.columns import as_text
from opsd.data.messages import split_at_markers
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
    digest.update(example.scenario.encode())
    with as_user_error("its media cannot be read", OSError):
        for medium in view.media:
            for content in _contents(medium.path if isinstance(medium, ImageSource) else medium.content):
                digest.update(content)
    images = tuple(str(image.path.absolute()) for image in view.images if isinstance(image.path, Path))
    return Question(digest.hexdigest()[:16], question_of(view.messages).text, example.answers, images)


def scenario_of(example: Example) -> str:
    """Return a digest of the columns that no prompt shows, which an environment may read.

    A row that has none only stands for an episode that the environment makes up, so its id tells it apart.
    """
    columns = {name: example.fields.get(name) for name, role in example.roles.items() if role == ColumnRole.UNREAD}
    if example.answers:
        columns["answer"] = example.answers
    return hashlib.sha256(json.dumps(columns or example.id, sort_keys=True, default=str).encode()).hexdigest()


def repeat_keys(example: Example, media_keys: Sequence[int]) -> tuple[int, int]:
    """Return two digests. An example repeats another if they have one in common.

    The first is of all that the student is shown. The second is of the question as the row has it, so it outlasts
    another template or system prompt. Those may hold what is asked about, so it takes the answers too.
    `media_keys` are equal for equal pixels.
    """
    view = example.student
    shown = [as_plain_message(message).text for message in view.messages]
    templated = [as_text(example.fields.get(key)) for key, role in example.roles.items() if role == ColumnRole.TEMPLATE]
    # A set, since a question's column is among both if a template reads it by name.
    written = sorted({_plain_text([text]) for text in (*_own_words(example), *templated)})
    answers = sorted(_plain_text([answer]) for answer in example.answers)
    return (
        _short_digest(_plain_text([*shown, view.tools, view.prefill]), media_keys, example.scenario),
        _short_digest(written, example.options, answers, media_keys, example.scenario),
    )


def _plain_text(texts: Iterable[str]) -> str:
    """Join texts without their media markers, letter case and spacing."""
    parts = (part for text in texts for part in split_at_markers(text) if isinstance(part, str))
    return " ".join(" ".join(parts).casefold().split())


def _short_digest(*values: object) -> int:
    return int.from_bytes(hashlib.sha256(json.dumps(values).encode()).digest()[:8], signed=True)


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
