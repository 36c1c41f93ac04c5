"""Adapting a chat to a chat template: what the template does not support is written as plain text, or rejected."""

import json
from collections.abc import Sequence
from dataclasses import replace
from itertools import count
from typing import Any

from opsd.data import with_calls_in_text, with_thought_in_text
from opsd.errors import UserError
from opsd.models.chat.dialect import Dialect, dialect_of
from opsd.models.chat.escaping import escape_tags
from opsd.models.chat.template import call_template
from opsd.models.families.base import Family
from opsd.types import Call, Message, Slot, View

_HOW_TO_CALL = (
    'To call a tool, write <tool_call>{"name": "its name", "arguments": {...}}</tool_call> and end your turn.'
)


def render_chat(family: Family, view: View, **options: Any) -> str:
    """Render a view's tools and messages with the model's chat template, to which `options` are passed."""
    return render_in_dialect(family, dialect_of(family), view, **options)


def render_in_dialect(family: Family, dialect: Dialect, view: View, **options: Any) -> str:
    """Render a view with the chat template, after rewriting whatever `dialect` says that the template does not support.

    Unsupported tools, calls, results, thoughts and system turns become plain text. Control tokens in the messages are
    escaped. `options` are passed to the template.
    """
    messages = _escape_opening_texts(family, view)
    messages = [_adapt_reply(message, dialect) for message in messages]
    messages = _link_results_to_calls(messages, dialect)
    if not dialect.writes_lone_results:
        messages = _lone_results_to_user_turns(messages)

    escape = family.control_tokens.escape
    notes = []
    if view.tools and dialect.takes_tools:
        options["tools"] = escape(_tool_schemas(view.tools, dialect))
    elif view.tools:
        schemas = json.dumps(json.loads(view.tools), ensure_ascii=False)
        notes.append(f"Tools:\n{schemas}")
    if view.tools and view.runs_calls and not dialect.writes_calls:
        notes.append(_HOW_TO_CALL)
    if notes:
        messages = _add_tool_note(messages, "\n".join(notes), dialect)

    if not dialect.writes_system_turn:
        messages = _merge_system_into_first_question(messages)
    turns = escape(dialect.turns(family, messages))
    return call_template(family, turns, **options)


def takes_tools(family: Family) -> bool:
    """Return whether the model's chat template renders the schemas that are passed to it as `tools`."""
    return dialect_of(family).takes_tools


def _escape_opening_texts(family: Family, view: View) -> list[Message]:
    """Return a view's messages, with tags escaped in what an environment's `reset` added to the last question."""
    messages = list(view.messages)
    for text in view.opening_texts:
        question_index = max(index for index, message in enumerate(messages) if message.role != "assistant")
        question = messages[question_index]
        escaped = escape_tags(family, text)
        parts = tuple(part.replace(text, escaped) if isinstance(part, str) else part for part in question.parts)
        messages[question_index] = replace(question, parts=parts)
    return messages


def _adapt_reply(message: Message, dialect: Dialect) -> Message:
    """Put an assistant turn's thought and tool calls in a form that the template renders. Other turns are unchanged."""
    if message.role != "assistant":
        return message
    if message.calls and dialect.writes_calls:
        _check_calls_are_supported(message, dialect)
    message = _adapt_thought(message, dialect)
    return message if dialect.writes_calls else with_calls_in_text(message)


def _check_calls_are_supported(message: Message, dialect: Dialect) -> None:
    """Raise a `UserError` if the template would lose some of a turn's tool calls, or the text beside them."""
    if len(message.calls) > 1 and not dialect.writes_several_calls:
        raise UserError(f"a turn has {len(message.calls)} tool calls, and the chat template has a place for only one")
    if message.text.strip() and not dialect.writes_text_beside_calls:
        raise UserError("a turn has words beside a tool call, and the chat template has no place for them")


def _adapt_thought(message: Message, dialect: Dialect) -> Message:
    """Put an assistant turn's thought where the template expects it, or drop it if the template has no place for it.

    Most templates then drop an earlier turn's thought themselves, since their models are not shown old thoughts.
    """
    if message.thought is None:
        return message

    has_native_calls = bool(message.calls) and dialect.writes_calls
    if dialect.keeps_thoughts_as_text:
        if has_native_calls and not dialect.writes_text_beside_calls:
            return replace(message, thought=None)
        return with_thought_in_text(message)

    first_part, *later_parts = message.parts
    if isinstance(first_part, str):
        first_part = first_part.lstrip()
    has_text_and_calls = has_native_calls and bool(message.text.strip())
    can_render_thought = dialect.writes_thought_beside_both or not has_text_and_calls
    thought = message.thought.strip() if can_render_thought else ""
    return replace(message, parts=(first_part, *later_parts), thought=thought or None)


def _link_results_to_calls(messages: Sequence[Message], dialect: Dialect) -> list[Message]:
    """Give each tool call an id, and each result the id and name of its call, by which templates pair them."""
    new_ids = (f"call{number:05}" for number in count(1))  # Mistral's templates require nine letters and digits
    linked = []
    unanswered: list[tuple[Call, str]] = []  # the last reply's original calls, each with the id that the template gets
    for message in messages:
        if message.role == "assistant":
            unanswered = []
            for call in message.calls:
                keeps_id = dialect.takes_any_call_id and call.id
                unanswered.append((call, call.id if keeps_id else next(new_ids)))
            calls = tuple(replace(call, id=call_id) for call, call_id in unanswered)
            linked.append(replace(message, calls=calls))
        elif message.role == "tool" and unanswered:
            index = _index_of_answered_call(message, [call for call, _ in unanswered])
            call, call_id = unanswered.pop(index)
            linked.append(replace(message, call_id=call_id, tool_name=message.tool_name or call.name))
        else:
            linked.append(message)
    return linked


def _index_of_answered_call(result: Message, calls: Sequence[Call]) -> int:
    """Return the index of the call that a tool result answers: the one with its id, else with its name, else 0."""
    for index, call in enumerate(calls):
        if call.id and call.id == result.call_id:
            return index
    for index, call in enumerate(calls):
        if call.name == result.tool_name:
            return index
    return 0


def _lone_results_to_user_turns(messages: Sequence[Message]) -> list[Message]:
    """Turn each tool result that follows no native tool call into a user turn.

    If calls have been written as plain text, that applies to all results.
    """
    converted: list[Message] = []
    follows_calls = False
    follows_lone_result = False
    for message in messages:
        if message.role == "assistant":
            follows_calls = bool(message.calls)
        is_lone_result = message.role == "tool" and not follows_calls
        if follows_lone_result and (is_lone_result or message.role == "user"):
            # Many templates reject two user turns in a row.
            converted[-1] = _merge_into_user_turn(converted[-1], message)
        elif is_lone_result:
            converted.append(Message("user", message.parts))
        else:
            converted.append(message)
        follows_lone_result = is_lone_result
    return converted


def _merge_into_user_turn(first: Message, second: Message) -> Message:
    """Concatenate two messages into one user turn, with a line break where two texts meet."""
    *earlier_parts, end_of_first = first.parts
    start_of_second, *later_parts = second.parts
    if isinstance(end_of_first, str) and isinstance(start_of_second, str):
        return Message("user", (*earlier_parts, f"{end_of_first}\n{start_of_second}", *later_parts))
    return Message("user", first.parts + second.parts)


def _tool_schemas(tools: str, dialect: Dialect) -> list[dict[str, Any]]:
    """Parse the JSON of the tools' schemas, adding an empty description and parameters if the template needs them."""
    schemas: list[dict[str, Any]] = json.loads(tools)
    if not dialect.needs_whole_schemas:
        return schemas
    for schema in schemas:
        function = schema.get("function", {})
        function.setdefault("description", "")
        function.setdefault("parameters", {"type": "object", "properties": {}})
    return schemas


def _merge_system_into_first_question(messages: Sequence[Message]) -> list[Message]:
    """Move the system prompt to the start of the first user turn, for a template that drops or rejects system turns."""
    first_turn, *later_turns = messages
    has_question = any(turn.role == "user" for turn in later_turns)
    if first_turn.role != "system" or not has_question:
        return list(messages)
    return _prepend_to_first_question(later_turns, (*first_turn.slots, f"{first_turn.text}\n"))


def _add_tool_note(messages: Sequence[Message], note: str, dialect: Dialect) -> list[Message]:
    """Append a note about the tools to the system turn, which is created if necessary.

    If the template renders no system turn, the note opens the first user turn instead.
    """
    if not dialect.writes_system_turn:
        return _prepend_to_first_question(messages, (f"{note}\n",))
    first_turn, *later_turns = messages
    if first_turn.role == "system":
        text = f"{first_turn.text}\n\n{note}".lstrip()
        return [Message("system", (*first_turn.slots, text)), *later_turns]
    return [Message("system", (note,)), *messages]


def _prepend_to_first_question(messages: Sequence[Message], parts: tuple[str | Slot, ...]) -> list[Message]:
    """Return the messages with `parts` inserted at the start of the first user turn."""
    question_index = next(index for index, message in enumerate(messages) if message.role == "user")
    question = messages[question_index]
    changed = list(messages)
    changed[question_index] = replace(question, parts=(*parts, *question.parts))
    return changed
