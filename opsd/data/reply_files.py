"""Reading of the file that `opsd grade` takes, in which each row has a reply and what to grade it against."""

import json
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from opsd.config import Config, SourceSettings
from opsd.data.chats.calls import are_calls
from opsd.data.chats.thoughts import with_think_tags
from opsd.data.code_sets import code_prefix
from opsd.data.columns import Columns, as_text, parse_cell
from opsd.data.options import Letter, consume_options
from opsd.data.readers import open_rows
from opsd.errors import UserError, blame
from opsd.types import Example, ImageSource, Message, Replies, Size, View

_LIST_COLUMNS = ("bbox", "images", "image_size", "resized_size", "completion_ids")
# For each column, how text that is really a list begins. An `answer` such as `[1, 2]` is an interval, and stays text.
_LIST_OPENINGS = dict.fromkeys(_LIST_COLUMNS, ("[", "(")) | {"answer": ("['", '["')}


def read_reply_file(file: str, config: Config) -> Iterator[tuple[Example, Replies]]:
    """Yield each row of a file for `opsd grade` as an example and the single reply to grade against it.

    A malformed row raises a `UserError` that gives its file and line.
    """
    rows = open_rows(SourceSettings(path=file), "opsd grade", ("text", "completion"))
    media_path = Path(config.data.media_root or file).expanduser()
    media_folder = media_path if media_path.is_dir() else media_path.parent
    for index in range(len(rows)):
        with blame(rows.origin(index)):
            row = {key: _read_cell(key, value) for key, value in rows[index].items() if value is not None}
            replies = _read_reply(row, config)
            example = _read_example(row, index, rows.origin(index), media_folder)
        yield example, replies


def _read_cell(key: str, value: Any) -> Any:
    """Return a cell as graders expect it: a list that a table holds as text is parsed, and gold calls become JSON."""
    if key == "answer" and isinstance(value, list) and are_calls(value):  # the `react` grader takes calls as JSON
        return json.dumps(value, default=str)
    if isinstance(value, str) and value.startswith(_LIST_OPENINGS.get(key, ())):
        return parse_cell(value)
    return value


def _read_reply(row: Mapping[str, Any], config: Config) -> Replies:
    """Return a row's reply, with its token ids and the size of the image that its model saw, if the row has them."""
    text = row.get(_reply_key(row))
    ids = row.get("completion_ids", [])
    if type(text) not in (str, int, float):
        key_list = ", ".join(row) or "no keys"
        raise UserError(f"the line needs `text`, the reply as a string; it has {key_list}")
    if not isinstance(ids, list):
        raise UserError("`completion_ids` should be a list")
    if config.reward.click_scale == "resized" and "bbox" in row and "resized_size" not in row:
        raise UserError("reward.click_scale is resized, so the line needs `resized_size`: [width, height]")
    return Replies([with_think_tags(str(text))], [tuple(ids)], _read_size(row, "resized_size"))


def _reply_key(row: Mapping[str, Any]) -> str:
    """Return the column that holds a row's reply, which is normally `text`.

    HumanEval's samples call it `completion`, and so do MBPP's, whose `text` is the problem.
    """
    if "completion" in row and ("text" not in row or "test_list" in row):
        return "completion"
    return "text"


def _read_size(row: Mapping[str, Any], key: str) -> Size | None:
    """Return the `[width, height]` in the column `key` as `(height, width)`, or `None` if there is no such column."""
    match row.get(key):
        case None:
            return None
        case [int(width), int(height)] if min(width, height) > 0:
            return height, width
    raise UserError(f"`{key}` should be [width, height], in whole pixels")


def _read_example(row: Mapping[str, Any], index: int, origin: str, media_folder: Path) -> Example:
    """Build the example that a row's reply is graded against, from its gold answers, options, prompt and images."""
    _read_size(row, "image_size")  # only to validate it
    # Graders need only an image's size, so its file is not used if the row gives that.
    paths = [] if "image_size" in row else _as_list(row.get("images", row.get("image", [])))
    images = tuple(ImageSource(media_folder / path) for path in paths if isinstance(path, str))
    if len(images) < len(paths) and "bbox" in row:
        raise UserError("`image` should be a path; or give `image_size`: [width, height]")
    prompt = row.get("prompt", row.get("question"))
    messages = (Message("user", (prompt,)),) if isinstance(prompt, str) else ()
    view = View(messages, images)

    answers, options = _read_answers(row)
    fields = {"id": index + 1} | {key: value for key, value in row.items() if key != "completion_ids"}
    return Example(fields["id"], origin, view, view, answers, code_prefix(fields) | fields, options=options)


def _read_answers(row: Mapping[str, Any]) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Return a row's accepted gold answers, and its options if the answer is a single choice among them."""
    raw_answer = row.get("answer", [])
    if isinstance(raw_answer, dict):  # only a user's reward function can interpret it
        return (), ()
    answers = tuple(text for text in _answer_texts(raw_answer) if text.strip())
    options = consume_options(Columns(row, {})) if answers else None
    if options is None:
        return answers, ()

    # Each row stands alone here, so the tally of the file's other rows is empty.
    letters = options.answer_as_letters(raw_answer, "answer", "answer", tally=Counter)
    answers = options.with_texts(_answer_texts(letters))
    if isinstance(letters, Letter):
        return answers, options.texts
    return answers, ()


def _as_list(value: Any) -> list[Any]:
    """Return a list unchanged, and wrap any other value in one."""
    return value if isinstance(value, list) else [value]


def _answer_texts(answer: Any) -> tuple[str, ...]:
    """Return a gold answer, or a list of them, as strings. Raise a `UserError` unless each is text or a number."""
    items = _as_list(answer)
    if not all(isinstance(item, str | int | float) for item in items):
        raise UserError("`answer` should be a string, a number, or a list of them")
    return tuple(as_text(item) for item in items)
