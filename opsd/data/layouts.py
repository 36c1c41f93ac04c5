"""Rewrites a row of any known layout as a native one. Each row is judged by its own columns."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from opsd.data.answer_columns import Answer, take_ending
from opsd.data.chats.calls import are_calls
from opsd.data.chats.schemas import are_tools, read_tools
from opsd.data.chats.turns import Chat, LastQuestion, Turn, is_chat, parsed_chat, read_chat, reply_text
from opsd.data.columns import ColumnMap, Columns, parsed, without_nulls
from opsd.data.grounding import fill_objects, read_bbox
from opsd.data.media_columns import add_inline_media, refuse_audio, take_implied_media, take_media
from opsd.data.names import CHAT_ONLY_KEYS, CONVERSATION_KEYS, MEDIA_KEYS, NAMES, QUESTION_KEYS, plain_name
from opsd.data.options import Options, take_options
from opsd.errors import UserError
from opsd.types import ColumnRole

# Later steps trust these, so a column of the same name that is turned off must not fill them.
_NATIVE_FIELDS = ("answer", "bbox", "teacher_prompt", *MEDIA_KEYS)
_PROMPT_TIERS = (("prompt",), CONVERSATION_KEYS, QUESTION_KEYS, ("question_stem",), ("input",))


@dataclass(frozen=True)
class Layout:
    """What the settings and the file say about reading a row."""

    columns: ColumnMap
    markers: bool  # whether text can mark media
    template_variables: Collection[str] | None  # of `data.prompt_template`, if there is one
    is_table: bool = False
    is_columnar: bool = False
    has_environment: bool = False


@dataclass(frozen=True)
class NativeRow:
    fields: dict[str, Any]  # every column, under the native fields. Media are lists of names or bytes.
    roles: dict[str, ColumnRole]  # what each column was taken for
    options: Options | None
    answer: Answer | None
    reply: Turn | None  # the row's own, where that has a thought or calls
    prefill: str
    teacher_prefill: str
    tools: list[Any]
    may_be_empty: bool = False  # its prompt, since an environment adds to it


def to_native(written: Mapping[str, Any], layout: Layout) -> NativeRow:
    row = Columns(written, layout.columns)
    _drop_padding(row, layout.is_columnar)
    key = _prompt_key(row, layout)
    chat = _take_chat(row, key, layout.markers)
    box = fill_objects(row, chat.turns)
    last_turn = _pop_reply(chat)
    prefill = ""
    # TRL continues such a `prompt`. Under any other name it is a whole conversation.
    is_prompt = key == "prompt" and plain_name(row.written_as(key)) == "prompt"
    if is_prompt and last_turn and "tool_calls" not in last_turn:
        prefill = _as_prefill(last_turn)
        last_turn = None
    system = _take_system(row, chat)
    options = take_options(row)
    tools = _take_tools(row, chat, layout.template_variables or ())
    ending = take_ending(row, chat.turns, last_turn, layout.is_table)
    if prefill and ending.lead_up.turns:
        raise UserError("`prompt` ends with the start of a reply, so its completion should be one turn")
    chat += ending.lead_up
    row.roles |= dict.fromkeys(chat.unread_keys, ColumnRole.UNREAD)
    native: dict[str, Any] = {"prompt": system + chat.turns}
    media = take_media(row)
    add_inline_media(media, chat, "")

    teacher_prefill = prefill
    if "teacher_prompt" in row:
        given = parsed_chat(row.take("teacher_prompt", ColumnRole.OTHER))
        told = read_chat(given, "teacher_prompt", layout.markers)
        add_inline_media(media, told, "teacher_")
        row.roles |= dict.fromkeys(told.unread_keys, ColumnRole.UNREAD)
        if any(tool not in tools for tool in told.tools):
            raise UserError("`teacher_prompt` describes tools that the student lacks, and both are given the same")
        if begun := _pop_reply(told):
            teacher_prefill = _as_prefill(begun)
        if isinstance(given, str) and key != "prompt":
            native["teacher_prompt"] = LastQuestion(told.turns)
        else:
            teacher_system = [] if told.turns[0]["role"] == "system" else system
            native["teacher_prompt"] = teacher_system + told.turns + ending.lead_up.turns
    if (box := read_bbox(row) or box) is not None:
        native["bbox"] = box
    if "id" in row:
        row.take("id", ColumnRole.OTHER)
    refuse_audio(row)
    native |= media or take_implied_media(row)
    row.take_for_template(layout.template_variables or ())
    fields = {name: value for name, value in row.fields.items() if name not in _NATIVE_FIELDS}
    return NativeRow(
        fields=fields | native,
        roles=row.roles,
        options=options,
        answer=ending.answer,
        reply=ending.reply,
        prefill=prefill,
        teacher_prefill=teacher_prefill,
        tools=tools,
        may_be_empty=layout.has_environment,
    )


def _drop_padding(row: Columns, is_columnar: bool) -> None:
    """Drop the nulls with which Parquet gives each call the arguments of all others. Any other null is an argument."""
    for name, value in row.left.items():
        may_hold_calls = is_columnar and (is_chat(value) or is_chat([value]) or are_calls(value))
        if may_hold_calls or _was_columnar(value):
            row.left[name] = without_nulls(value)


def _was_columnar(value: Any) -> bool:
    """Return whether a value is a chat that was exported from Parquet, whose first turn then has a null for calls."""
    if not is_chat(value):
        return False
    first_turn = value[0]
    return first_turn.get("tool_calls", []) is None and first_turn.get("role") != "assistant"


def _prompt_key(row: Columns, layout: Layout) -> str | None:
    """The column that holds the prompt. None if a template or an environment writes the prompt without one."""
    given = next(filter(None, ([key for key in tier if key in row] for tier in _PROMPT_TIERS)), [])
    given = given or [key for key in CHAT_ONLY_KEYS if is_chat(parsed_chat(row.left.get(key)))]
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
    if layout.has_environment:
        return None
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


def _as_prefill(turn: Turn) -> str:
    """Return the start of a reply as one text. A thought that no words follow stays open, for the model to go on."""
    if "tool_calls" in turn:
        raise UserError("a prompt cannot end with a tool call that has no result")
    text = reply_text(turn)
    if "reasoning_content" not in turn:
        return text
    opened = f"<think>\n{turn['reasoning_content']}"
    return f"{opened}\n</think>\n\n{text}" if text else opened


def _take_system(row: Columns, chat: Chat) -> list[Turn]:
    """Return the system column as a turn, unless the conversation already opens with the same one."""
    names = row.among(NAMES["system"])
    if not names:
        return []
    content = row.take(names[0], ColumnRole.SYSTEM)
    turns = read_chat([{"role": "system", "content": content}], names[0], markers=False).turns
    return [] if turns == chat.turns[:1] else turns


def _take_tools(row: Columns, chat: Chat, template_variables: Collection[str]) -> list[dict[str, Any]]:
    """Return the tools of the row's column, and any others that its turns describe."""
    if row.is_off("tools"):
        return []
    # OpenAI's older name, and BFCL's. A prompt template that reads one lists the tools in its own way.
    other_names = [name for name in row.among(["functions", "function"]) if name not in template_variables]
    names = row.among(["tools"]) or [name for name in other_names if are_tools(row.left[name])]
    tools = read_tools(row.take(names[0], ColumnRole.OTHER), names[0]) if names else []
    for tool in chat.tools:
        if tool not in tools:
            tools.append(tool)
    return tools
