"""Conversion of a row of any known layout into a native row, which has opsd's own fields.

A layout is a convention for naming and nesting columns, such as TRL's, Alpaca's or ShareGPT's. Each row is recognised
by its own columns, so one file can mix layouts.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from opsd.data.answer_columns import GoldAnswer, consume_ending
from opsd.data.chats.calls import are_calls
from opsd.data.chats.schemas import are_tools, read_tools
from opsd.data.chats.turns import Chat, LastQuestion, Turn, is_chat, parse_chat_cell, read_chat, reply_text
from opsd.data.columns import ColumnMap, Columns, parse_cell, without_nulls
from opsd.data.grounding import fill_objects, read_bbox
from opsd.data.media_columns import Media, add_inline_media, consume_implied_media, consume_media, reject_audio
from opsd.data.names import CHAT_ONLY_KEYS, COLUMN_NAMES, CONVERSATION_KEYS, MEDIA_KEYS, QUESTION_KEYS, plain_name
from opsd.data.options import Options, consume_options
from opsd.errors import UserError
from opsd.types import ColumnRole

# Later stages trust these fields, so a column of the same name that is turned off must not fill them.
_NATIVE_FIELDS = ("answer", "bbox", "teacher_prompt", *MEDIA_KEYS)
# The prompt comes from the first of these tiers in which the row has a column. Within a tier, no name has priority.
_PROMPT_TIERS = (("prompt",), CONVERSATION_KEYS, QUESTION_KEYS, ("question_stem",), ("input",))


@dataclass(frozen=True)
class ReadingRules:
    """What the settings and a file's format say about how to read its rows.

    Attributes:
        columns: The source's `data.columns`.
        markers: Whether tags such as `<image>` in a prompt's text mark media.
        template_variables: The variables of `data.prompt_template`, or `None` if there is no template.
        is_table: Whether every value is text, as in CSV.
        is_columnar: Whether mappings are padded with nulls, as in Parquet.
        has_environment: Whether the run has an environment, which can supply the prompt.
    """

    columns: ColumnMap
    markers: bool
    template_variables: Collection[str] | None
    is_table: bool = False
    is_columnar: bool = False
    has_environment: bool = False


@dataclass(frozen=True)
class NativeRow:
    """A row in opsd's own layout.

    Attributes:
        fields: The row's columns, overlaid with the native fields. `prompt` and `teacher_prompt` are lists of turns,
            and each media field is a list of names or bytes.
        roles: What each column was used for.
        options: The options of a multiple-choice question.
        answer: The gold answer.
        reply: The row's own reply, if it has a thought or tool calls.
        prefill: The start of the reply that ends the row's prompt, which the student continues.
        teacher_prefill: The same for the teacher.
        tools: The schemas of the tools that the prompt offers.
        may_be_empty: Whether the prompt may be empty, since an environment adds to it.
    """

    fields: dict[str, Any]
    roles: dict[str, ColumnRole]
    options: Options | None
    answer: GoldAnswer | None
    reply: Turn | None
    prefill: str
    teacher_prefill: str
    tools: list[Any]
    may_be_empty: bool = False


def to_native(raw_row: Mapping[str, Any], rules: ReadingRules) -> NativeRow:
    """Recognise a row's columns, and convert them into opsd's own fields: the prompt, the answer, media and so on.

    Each stage consumes the columns that it uses, so the order of the stages decides who gets an ambiguous column. Media
    are only named here, and not yet looked for.

    Raises:
        UserError: If the row has no prompt, or a column is ambiguous or malformed.
    """
    row = Columns(raw_row, rules.columns)
    _drop_padding(row, rules.is_columnar)
    template_variables = rules.template_variables or ()

    # The prompt.
    prompt_key = _choose_prompt_column(row, rules)
    chat = _consume_chat(row, prompt_key, rules.markers)
    reply_box = fill_objects(row, chat.turns)
    last_turn = _pop_reply(chat)
    prefill = ""
    # As in TRL, a reply at the end of a column named `prompt` is continued. Under any other name it is complete.
    is_named_prompt = prompt_key == "prompt" and plain_name(row.original_name(prompt_key)) == "prompt"
    if is_named_prompt and last_turn and "tool_calls" not in last_turn:
        prefill = _as_prefill(last_turn)
        last_turn = None
    system_turns = _consume_system_prompt(row, chat)
    options = consume_options(row)
    tools = _consume_tools(row, chat, template_variables)

    # The answer, and the turns of a completion that lead up to it.
    ending = consume_ending(row, chat.turns, last_turn, rules.is_table)
    if prefill and ending.earlier_turns.turns:
        raise UserError("`prompt` ends with the start of a reply, so its completion should be one turn")
    chat += ending.earlier_turns
    row.roles |= dict.fromkeys(chat.unread_keys, ColumnRole.UNREAD)
    native_fields: dict[str, Any] = {"prompt": system_turns + chat.turns}
    media = consume_media(row)
    add_inline_media(media, chat, "")

    # The teacher's prompt.
    teacher_prefill = prefill
    if "teacher_prompt" in row:
        raw_prompt = parse_chat_cell(row.consume("teacher_prompt", ColumnRole.OTHER))
        teacher_chat = _read_teacher_chat(raw_prompt, row, media, tools, rules.markers)
        if begun_reply := _pop_reply(teacher_chat):
            teacher_prefill = _as_prefill(begun_reply)
        if isinstance(raw_prompt, str) and prompt_key != "prompt":
            native_fields["teacher_prompt"] = LastQuestion(teacher_chat.turns)
        else:
            teacher_system = [] if teacher_chat.turns[0]["role"] == "system" else system_turns
            native_fields["teacher_prompt"] = teacher_system + teacher_chat.turns + ending.earlier_turns.turns

    # Everything else.
    box = read_bbox(row) or reply_box
    if box is not None:
        native_fields["bbox"] = box
    if "id" in row:
        row.consume("id", ColumnRole.OTHER)
    reject_audio(row)
    native_fields |= media or consume_implied_media(row)
    row.mark_template_columns(template_variables)

    other_fields = {name: value for name, value in row.fields.items() if name not in _NATIVE_FIELDS}
    return NativeRow(
        fields=other_fields | native_fields,
        roles=row.roles,
        options=options,
        answer=ending.answer,
        reply=ending.reply,
        prefill=prefill,
        teacher_prefill=teacher_prefill,
        tools=tools,
        may_be_empty=rules.has_environment,
    )


def _read_teacher_chat(raw_prompt: Any, row: Columns, media: Media, tools: list[Any], markers: bool) -> Chat:
    """Read a row's `teacher_prompt`, adding the media that it names to `media` and its unused keys to `row.roles`.

    It may describe only the student's `tools`, since both models are given the same ones.
    """
    chat = read_chat(raw_prompt, "teacher_prompt", markers)
    add_inline_media(media, chat, "teacher_")
    row.roles |= dict.fromkeys(chat.unread_keys, ColumnRole.UNREAD)
    if any(tool not in tools for tool in chat.tools):
        raise UserError("`teacher_prompt` describes tools that the student lacks, and both are given the same")
    return chat


def _drop_padding(row: Columns, is_columnar: bool) -> None:
    """Remove the nulls from a row's chats and tool calls, in place, if they come from a columnar file.

    Parquet pads each call's arguments with nulls for those of all other calls. In other files a null is a real
    argument.
    """
    for name, value in row.remaining.items():
        may_have_padded_calls = is_columnar and (is_chat(value) or is_chat([value]) or are_calls(value))
        if may_have_padded_calls or _was_columnar(value):
            row.remaining[name] = without_nulls(value)


def _was_columnar(value: Any) -> bool:
    """Return whether a value is a chat that was exported from Parquet, and so is padded with nulls.

    The sign is a null `tool_calls` on a first turn that is not the assistant's.
    """
    if not is_chat(value):
        return False
    first_turn = value[0]
    return first_turn.get("tool_calls", []) is None and first_turn.get("role") != "assistant"


def _choose_prompt_column(row: Columns, rules: ReadingRules) -> str | None:
    """Return the column that holds a row's prompt, or `None` if a template or an environment writes it without one.

    Several equally good columns are accepted if they hold the same chat, and the duplicates are then consumed.

    Raises:
        UserError: If a column is needed, and there is none or it is ambiguous.
    """
    candidates = _prompt_candidates(row)
    template_writes_prompt = rules.template_variables is not None and "prompt" not in rules.template_variables

    if candidates:
        key, *duplicates = candidates
        if all(_turns_of(row, duplicate) == _turns_of(row, key) for duplicate in duplicates):
            for duplicate in duplicates:
                row.consume(duplicate, ColumnRole.PROMPT)
            # A template replaces only the last question, so a chat is still needed for its other turns.
            if template_writes_prompt and not is_chat(parse_chat_cell(row.remaining[key])):
                return None
            return key
    if template_writes_prompt:
        return None

    if candidates:
        first, second = candidates[:2]
        raise UserError(
            f"`{first}` or `{second}` could be the prompt; set data.columns to {{prompt: {first}}} or "
            f"{{prompt: {second}}}, or build it with data.prompt_template"
        )
    for key in ("annotation", "file_name"):  # InternVL's and LLaMA-Factory's lists of datasets
        if any(isinstance(value, dict) and key in value for value in row.remaining.values()):
            raise UserError(f"this lists other files, under `{key}`; give those to data.train, as a list")
    if rules.has_environment:
        return None
    column_list = ", ".join(row.remaining) or "none"
    raise UserError(
        f"the row has no `prompt` (its fields: {column_list}); name the right one in data.columns, "
        "or build it with data.prompt_template"
    )


def _prompt_candidates(row: Columns) -> list[str]:
    """Return the row's columns that have the highest priority as its prompt. There may be none, or several."""
    for tier in _PROMPT_TIERS:
        candidates = [key for key in tier if key in row]
        if candidates:
            return candidates
    return [key for key in CHAT_ONLY_KEYS if is_chat(parse_chat_cell(row.remaining.get(key)))]


def _turns_of(row: Columns, key: str) -> list[Turn]:
    """Read the column `key` as a chat, without consuming it, and return its turns."""
    return read_chat(parse_chat_cell(row.remaining[key]), key).turns


def _consume_chat(row: Columns, key: str | None, markers: bool) -> Chat:
    """Consume the prompt's column `key` as a chat, together with Alpaca's `input` and an earlier `history`.

    If `key` is `None`, the chat is one empty user turn, for a template or an environment to fill.
    """
    if key is None:
        return Chat([{"role": "user", "content": ""}])
    prompt = parse_chat_cell(row.consume(key, ColumnRole.PROMPT))
    if key == "instruction" and isinstance(prompt, str) and isinstance(row.remaining.get("input"), str):
        input_text = row.consume("input", ColumnRole.PROMPT)
        prompt = f"{prompt}\n{input_text}".strip()
    if key in CONVERSATION_KEYS and isinstance(prompt, str):
        raise UserError(f"`{key}` should be a list of turns")
    chat = read_chat(prompt, key, markers)

    if key == "prompt" or "history" not in row:
        return chat
    history = parse_cell(row.consume("history", ColumnRole.PROMPT))
    if not history:
        return chat
    if not isinstance(history, list):
        raise UserError("`history` should be a list of [question, answer] pairs")
    return read_chat(history, "history", markers) + chat


def _pop_reply(chat: Chat) -> Turn | None:
    """Remove and return a chat's last turn if it is the assistant's and not the only turn, or else return `None`."""
    if len(chat.turns) > 1 and chat.turns[-1]["role"] == "assistant":
        return chat.turns.pop()
    return None


def _as_prefill(turn: Turn) -> str:
    """Return an unfinished assistant's turn as the text that the model should continue.

    Its thought is put in `<think>` tags. If no text follows the thought, the tag stays open.
    """
    if "tool_calls" in turn:
        raise UserError("a prompt cannot end with a tool call that has no result")
    text = reply_text(turn)
    if "reasoning_content" not in turn:
        return text
    open_thought = f"<think>\n{turn['reasoning_content']}"
    return f"{open_thought}\n</think>\n\n{text}" if text else open_thought


def _consume_system_prompt(row: Columns, chat: Chat) -> list[Turn]:
    """Consume a row's system column, and return it as a list of one turn to put before `chat`.

    The list is empty if there is no such column, or if the chat already opens with the same turn.
    """
    names = row.filled(COLUMN_NAMES["system"])
    if not names:
        return []
    content = row.consume(names[0], ColumnRole.SYSTEM)
    turns = read_chat([{"role": "system", "content": content}], names[0], markers=False).turns
    return [] if turns == chat.turns[:1] else turns


def _consume_tools(row: Columns, chat: Chat, template_variables: Collection[str]) -> list[dict[str, Any]]:
    """Consume a row's column of tools, and return their schemas with any others that the chat's turns describe."""
    if row.is_disabled("tools"):
        return []
    names = row.filled(["tools"])
    if not names:
        # These are OpenAI's older name and BFCL's. A prompt template that uses one lists the tools in its own way.
        other_names = [name for name in row.filled(["functions", "function"]) if name not in template_variables]
        names = [name for name in other_names if are_tools(row.remaining[name])]

    tools = read_tools(row.consume(names[0], ColumnRole.OTHER), names[0]) if names else []
    for tool in chat.tools:
        if tool not in tools:
            tools.append(tool)
    return tools
