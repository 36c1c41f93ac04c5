"""Rewrites a row of any known layout as a native one. Each row is judged by its own columns."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from opsd.data.answer_columns import Answer, take_answer
from opsd.data.columns import ColumnMap, Columns, parsed, without_nulls
from opsd.data.grounding import fill_objects, read_bbox
from opsd.data.media_columns import add_inline_media, refuse_audio, take_implied_media, take_media
from opsd.data.names import CONVERSATION_KEYS, MEDIA_KEYS, NAMES, QUESTION_KEYS, plain_name
from opsd.data.options import Options, take_options
from opsd.data.turns import Chat, LastQuestion, Turn, is_chat, parsed_chat, read_chat, reply_text
from opsd.errors import UserError
from opsd.types import ColumnRole

# Later steps trust these, so a column of the same name that is turned off must not fill them.
_NATIVE_FIELDS = ("answer", "bbox", "teacher_prompt", *MEDIA_KEYS)
_PROMPT_TIERS = (("prompt",), CONVERSATION_KEYS, QUESTION_KEYS, ("question_stem",), ("input",), ("chosen",))


@dataclass(frozen=True)
class Layout:
    """What the settings and the file say about reading a row."""

    columns: ColumnMap
    markers: bool  # whether text can mark media
    is_table: bool
    template_variables: Collection[str] | None  # of `data.prompt_template`, if there is one


@dataclass(frozen=True)
class NativeRow:
    fields: dict[str, Any]  # every column, under the native fields. Media are lists of names or bytes.
    roles: dict[str, ColumnRole]  # what each column was taken for
    options: Options | None
    answer: Answer | None
    prefill: str
    teacher_prefill: str
    tools: list[Any]


def to_native(written: Mapping[str, Any], layout: Layout) -> NativeRow:
    row = Columns(written, layout.columns)
    key = _prompt_key(row, layout)
    chat = _take_chat(row, key, layout.markers)
    box = fill_objects(row, chat.turns)
    reply, prefill = _pop_reply(chat), ""
    # TRL continues such a `prompt`. Under any other name it is a whole conversation.
    if reply and key == "prompt" and plain_name(row.written_as(key)) == "prompt" and "tool_calls" not in reply:
        prefill, reply = reply_text(reply), None
    system = _take_system(row, chat)
    options, tools = take_options(row), _take_tools(row)
    answer = take_answer(row, reply, layout.is_table)
    native: dict[str, Any] = {"prompt": system + chat.turns}
    media = take_media(row)
    add_inline_media(media, chat, "")

    teacher_prefill = prefill
    if "teacher_prompt" in row:
        given = parsed_chat(row.take("teacher_prompt", ColumnRole.OTHER))
        told = read_chat(given, "teacher_prompt", layout.markers)
        add_inline_media(media, told, "teacher_")
        teacher_prefill = reply_text(begun) if (begun := _pop_reply(told)) else prefill
        if isinstance(given, str) and key != "prompt":
            native["teacher_prompt"] = LastQuestion(told.turns)
        else:
            native["teacher_prompt"] = told.turns if told.turns[0]["role"] == "system" else system + told.turns
    if (box := read_bbox(row) or box) is not None:
        native["bbox"] = box
    if "id" in row:
        row.take("id", ColumnRole.OTHER)
    refuse_audio(row)
    native |= media or take_implied_media(row)
    row.take_for_template(layout.template_variables or ())
    fields = {name: value for name, value in row.fields.items() if name not in _NATIVE_FIELDS}
    return NativeRow(fields | native, row.roles, options, answer, prefill, teacher_prefill, tools)


def _prompt_key(row: Columns, layout: Layout) -> str | None:
    """The column that holds the prompt. None if a template builds the prompt without one."""
    given = next(filter(None, ([key for key in tier if key in row] for tier in _PROMPT_TIERS)), [])
    if given == ["chosen"] and not is_chat(parsed_chat(row.left["chosen"])):
        given = []
    if given and all(_turns_of(row, key) == _turns_of(row, given[0]) for key in given[1:]):
        for twin in given[1:]:
            row.take(twin, ColumnRole.PROMPT)
        if layout.template_variables is None or "prompt" in layout.template_variables:
            return given[0]
        return given[0] if is_chat(parsed_chat(row.left[given[0]])) else None
    if layout.template_variables is not None and "prompt" not in layout.template_variables:
        return None
    if given:
        raise UserError(
            f"`{given[0]}` or `{given[1]}` could be the prompt; set data.columns to {{prompt: {given[0]}}} or "
            f"{{prompt: {given[1]}}}, or build it with data.prompt_template"
        )
    for key in ("annotation", "file_name"):  # InternVL's and LLaMA-Factory's lists of data sets
        if any(isinstance(value, dict) and key in value for value in row.left.values()):
            raise UserError(f"this lists other files, under `{key}`; give those to data.train, as a list")
    raise UserError(
        f"the row has no `prompt` (its fields: {', '.join(row.left) or 'none'}); name the right one in data.columns, "
        "or build it with data.prompt_template"
    )


def _turns_of(row: Columns, key: str) -> list[Turn]:
    return read_chat(parsed_chat(row.left[key]), key).turns


def _take_chat(row: Columns, key: str | None, markers: bool) -> Chat:
    if key is None:
        return Chat([{"role": "user", "content": ""}])
    prompt = parsed_chat(row.take(key, ColumnRole.PROMPT))
    if key == "instruction" and isinstance(prompt, str) and isinstance(row.left.get("input"), str):
        prompt = f"{prompt}\n{row.take('input', ColumnRole.PROMPT)}".strip()
    if key in CONVERSATION_KEYS and isinstance(prompt, str):
        raise UserError(f"`{key}` should be a list of turns")
    chat = read_chat(prompt, key, markers)
    if key != "prompt" and "history" in row and (history := parsed(row.take("history", ColumnRole.PROMPT) or [])):
        if not isinstance(history, list):
            raise UserError("`history` should be a list of [question, answer] pairs")
        chat = read_chat(history, "history", markers) + chat
    return chat


def _pop_reply(chat: Chat) -> Turn | None:
    return chat.turns.pop() if len(chat.turns) > 1 and chat.turns[-1]["role"] == "assistant" else None


def _take_system(row: Columns, chat: Chat) -> list[Turn]:
    """Return the system column as a turn, unless the conversation already opens with the same one."""
    names = row.among(NAMES["system"])
    if not names:
        return []
    content = row.take(names[0], ColumnRole.SYSTEM)
    turns = read_chat([{"role": "system", "content": content}], names[0], markers=False).turns
    return [] if turns == chat.turns[:1] else turns


def _take_tools(row: Columns) -> list[Any]:
    tools = parsed(row.take("tools", ColumnRole.OTHER)) if row.among(["tools"]) else []
    tools = list(map(parsed, tools)) if isinstance(tools, list) else [tools]
    if not all(isinstance(tool, dict) for tool in tools):
        raise UserError("`tools` should be a list of JSON schemas; if it holds none, set data.columns to {tools: null}")
    return without_nulls(tools)
