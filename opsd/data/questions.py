"""Digests that recognise two examples as the same question, whatever file, template or instruction each came with."""

import hashlib
import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from opsd.data.chats.normal_form import as_plain_message, parse_turns
from opsd.data.columns import as_text
from opsd.data.messages import split_at_markers
from opsd.data.names import PROMPT_KEYS, plain_name
from opsd.data.templates import last_user_turn
from opsd.errors import as_user_error
from opsd.types import ColumnRole, Example, ImageSource


@dataclass(frozen=True)
class Question:
    """A held-out question, as it is recorded with a model's replies.

    Attributes:
        key: A digest of the row's question, options, answers and media, by which the results of different runs are
            paired. Runs store it, so the way in which it is computed must not change.
        text: The last user turn, as the student saw it.
        answers: The accepted gold answers.
        images: The absolute paths of those images that are files.
    """

    key: str
    text: str
    answers: tuple[str, ...]
    images: tuple[str, ...]


def describe_question(example: Example) -> Question:
    """Return an example's question, with a key that identifies it across runs. This reads the example's media files."""
    view = example.student
    words = _join_without_markers(_original_question_texts(example)).split()
    digest = hashlib.sha256(json.dumps([words, example.options, example.answers]).encode())
    digest.update(example.scenario.encode())
    with as_user_error("its media cannot be read", OSError):
        for medium in view.media:
            files = medium.path if isinstance(medium, ImageSource) else medium.content
            for content in _file_contents(files):
                digest.update(content)

    image_paths = tuple(str(image.path.absolute()) for image in view.images if isinstance(image.path, Path))
    return Question(digest.hexdigest()[:16], last_user_turn(view.messages).text, example.answers, image_paths)


def scenario_of(example: Example) -> str:
    """Return a digest that distinguishes the rows of an environment, whose prompts may all be the same.

    It covers the answers and the columns that no prompt shows, which the environment may read. A row with neither
    stands for an episode that the environment makes up, so its id is hashed instead.
    """
    columns = {name: example.fields.get(name) for name, role in example.roles.items() if role == ColumnRole.UNREAD}
    if example.answers:
        columns["answer"] = example.answers
    return hashlib.sha256(json.dumps(columns or example.id, sort_keys=True, default=str).encode()).hexdigest()


def repeat_keys(example: Example, media_keys: Sequence[int]) -> tuple[int, int]:
    """Return two digests for finding duplicates: an example repeats another if they have either one in common.

    The first covers all that the student is shown. The second covers the question as the row has it, so it survives a
    change of template or system prompt. Since those may hold the very thing that is asked about, it covers the answers
    too. Both ignore letter case and spacing.

    Args:
        media_keys: A hash of the pixels of each of the student's images and videos.
    """
    view = example.student
    message_texts = [as_plain_message(message).text for message in view.messages]
    prompt_text = _normalize([*message_texts, view.tools, view.prefill])
    prompt_key = _short_digest(prompt_text, media_keys, example.scenario)

    template_columns = [column for column, role in example.roles.items() if role == ColumnRole.TEMPLATE]
    template_texts = [as_text(example.fields.get(column)) for column in template_columns]
    # A set, since the question's column is in both lists if a template uses it by name.
    row_texts = {_normalize([text]) for text in (*_original_question_texts(example), *template_texts)}
    answers = sorted(_normalize([answer]) for answer in example.answers)
    row_key = _short_digest(sorted(row_texts), example.options, answers, media_keys, example.scenario)
    return prompt_key, row_key


def _join_without_markers(texts: Iterable[str]) -> str:
    """Join texts with spaces, leaving out their `<image>` and `<video>` markers."""
    parts = []
    for text in texts:
        parts += [part for part in split_at_markers(text) if isinstance(part, str)]
    return " ".join(parts)


def _normalize(texts: Iterable[str]) -> str:
    """Join texts for comparison: without media markers, case-folded, and with single spaces."""
    return " ".join(_join_without_markers(texts).casefold().split())


def _short_digest(*values: object) -> int:
    """Hash JSON-serializable values into a signed 64-bit integer."""
    return int.from_bytes(hashlib.sha256(json.dumps(values).encode()).digest()[:8], signed=True)


def _original_question_texts(example: Example) -> list[str]:
    """Return an example's user turns as its row has them, before any template or instruction is applied.

    If a template builds the whole prompt, the result is the template's column with a usual name for a question, or else
    all of the columns that the template uses.
    """
    messages = parse_turns(example.fields["prompt"], markers=False)
    user_texts = [message.text for message in messages if message.role == "user"]
    if any(user_texts):
        return user_texts

    template_names = {plain_name(column) for column, role in example.roles.items() if role == ColumnRole.TEMPLATE}
    values = {
        plain_name(column): value for column, value in example.fields.items() if plain_name(column) in template_names
    }
    for name in PROMPT_KEYS:
        if name in values:
            return [as_text(values[name])]
    return [as_text(values[name]) for name in sorted(values)]


def _file_contents(medium: Path | bytes | tuple[Path | bytes, ...]) -> Iterator[bytes]:
    """Yield the bytes of an image or a video file, or of each frame of a video that is a folder or a tuple."""
    if isinstance(medium, bytes):
        yield medium
    elif isinstance(medium, Path) and not medium.is_dir():
        yield medium.read_bytes()
    else:
        frames = sorted(medium.iterdir()) if isinstance(medium, Path) else medium
        for frame in frames:
            yield from _file_contents(frame)
