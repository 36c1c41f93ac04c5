"""Probing what a chat template does with thoughts, tools and tool calls, by rendering trial chats.

Templates silently ignore keys that they do not know. So each trial chat contains unique marker words, and a feature
counts as supported if its markers appear in the rendered text.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

from opsd.data import CONTROL_TOKEN_MARKS, KNOWN_MARKS, THINK_MARKS, ThoughtMarks
from opsd.errors import UserError
from opsd.models.chat.switch import without_empty_thought, without_switch
from opsd.models.chat.template import TRIAL_VIEW, call_template, template_source
from opsd.models.families.base import Family
from opsd.types import Call, Message

# The keys under which the known templates look for a turn's thought.
_THOUGHT_KEYS = ("reasoning_content", "thinking", "reasoning", "thought", "tool_plan")

# The marker words, and the trial tools and messages that contain them.
_TEXT = "opsd_text"
_THOUGHT = "opsd_thought"
_RESULT = "opsd_result"
_VALUE = "opsd_value"
_CALL = Call("opsd_first", json.dumps({"key": _VALUE}), "call00001")
_SECOND_CALL = Call("opsd_second", "{}", "call00002")
_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}, "required": []}
_TOOL = {"type": "function", "function": {"name": "opsd_tool", "description": "A tool.", "parameters": _PARAMETERS}}
_BARE_TOOL = {"type": "function", "function": {"name": "opsd_tool"}}

_PLAIN_REPLY = Message("assistant", (_TEXT,))
_THOUGHTFUL_REPLY = replace(_PLAIN_REPLY, thought=_THOUGHT)
_CALLING_REPLY = Message("assistant", ("",), calls=(_CALL,))
_RESULT_TURN = Message("tool", (_RESULT,), call_id=_CALL.id, tool_name=_CALL.name)


@dataclass(frozen=True)
class Dialect:
    """The features that a chat template supports, and the form in which it expects them.

    Attributes:
        takes_tools: It renders the `tools` argument.
        writes_system_turn: It renders a system message.
        needs_whole_schemas: It fails on a tool that has no description or no parameters.
        writes_calls: It renders tool calls and their results.
        arguments_as_text: It expects a call's arguments as a JSON string, and not as a mapping.
        takes_any_call_id: It accepts call ids of any form.
        writes_several_calls: It renders more than one call in a turn.
        writes_text_beside_calls: It renders the text of a turn that also has calls.
        writes_thought_beside_both: It renders the thought of a turn that has both text and calls.
        writes_lone_results: It renders a tool result that follows no call.
        results_as_text: It expects a tool result as a string, even if other turns are lists of typed parts.
        thought_key: The key of a turn from which it reads the thought, or `None` if it reads none.
        marks: The strings that open and close a thought.
    """

    takes_tools: bool = False
    writes_system_turn: bool = False
    needs_whole_schemas: bool = False
    writes_calls: bool = False
    arguments_as_text: bool = False
    takes_any_call_id: bool = False
    writes_several_calls: bool = False
    writes_text_beside_calls: bool = False
    writes_thought_beside_both: bool = False
    writes_lone_results: bool = False
    results_as_text: bool = False
    thought_key: str | None = None
    marks: ThoughtMarks = THINK_MARKS

    @property
    def keeps_thoughts_as_text(self) -> bool:
        """Whether the model has no native form for a thought, which is then put before the text in <think> tags."""
        return self.thought_key is None and self.marks == THINK_MARKS

    def turns(self, family: Family, messages: Sequence[Message]) -> list[dict[str, Any]]:
        """Convert messages to dictionaries for the chat template, with the keys and value types that it expects."""
        turns = family.to_turns(messages)
        for message, turn in zip(messages, turns, strict=True):
            if self.results_as_text and message.role == "tool":
                turn["content"] = message.text
            if "reasoning_content" in turn and self.thought_key:
                turn[self.thought_key] = turn.pop("reasoning_content")
            if self.arguments_as_text:
                for call in turn.get("tool_calls", ()):
                    function = call["function"]
                    function["arguments"] = json.dumps(function["arguments"], ensure_ascii=False)
        return turns


@lru_cache(maxsize=16)
def dialect_of(family: Family) -> Dialect:
    """Find out which features a model's chat template supports, by rendering trial chats with it."""
    takes_tools = "opsd_tool" in _render_after_question(family, Dialect(), [], tools=[_TOOL])
    takes_bare_tools = "opsd_tool" in _render_after_question(family, Dialect(), [], tools=[_BARE_TOOL])
    system_chat = [Message("system", (_TEXT,)), *TRIAL_VIEW.messages]
    dialect = Dialect(
        takes_tools=takes_tools,
        writes_system_turn=_TEXT in _try_render(family, Dialect(), system_chat),
        needs_whole_schemas=takes_tools and not takes_bare_tools,
    )
    dialect = _probe_tool_calls(family, dialect)
    dialect = _probe_thought_key(family, dialect)
    return replace(dialect, marks=_probe_thought_marks(family, dialect))


def thought_tags(family: Family) -> tuple[str, str]:
    """Return the tags that open and close a model's thought, without surrounding white space."""
    marks = dialect_of(family).marks
    return marks.opener, marks.closer


def _probe_tool_calls(family: Family, dialect: Dialect) -> Dialect:
    """Return `dialect` with its fields about tool calls filled in, or unchanged if the template renders no calls.

    A call's arguments are tried first as a mapping, and then as a JSON string.
    """
    for arguments_as_text in (False, True):
        candidate = replace(dialect, writes_calls=True, arguments_as_text=arguments_as_text)
        writes_last_call = _renders_all(family, candidate, [_CALLING_REPLY], _CALL.name, _VALUE)
        writes_earlier_call = _renders_all(
            family, candidate, [_CALLING_REPLY, _RESULT_TURN], _CALL.name, _VALUE, _RESULT
        )
        if not (writes_last_call and writes_earlier_call):
            continue

        two_calls = replace(_CALLING_REPLY, calls=(_CALL, _SECOND_CALL))
        text_and_call = replace(_PLAIN_REPLY, calls=(_CALL,))
        call_with_long_id = replace(_CALLING_REPLY, calls=(replace(_CALL, id="call_with_a_long_id"),))
        return replace(
            candidate,
            takes_any_call_id=_renders_all(family, candidate, [call_with_long_id], _CALL.name),
            writes_several_calls=_renders_all(family, candidate, [two_calls], _CALL.name, _SECOND_CALL.name),
            writes_text_beside_calls=_renders_all(family, candidate, [text_and_call], _TEXT, _CALL.name),
            writes_lone_results=_renders_all(family, candidate, [_PLAIN_REPLY, _RESULT_TURN], _RESULT),
        )
    return dialect


def _probe_thought_key(family: Family, dialect: Dialect) -> Dialect:
    """Return `dialect` with the first key under which the template renders a thought, or unchanged if there is none."""
    # A reply with a call is tried too, since Gemma 4's first templates render a thought only before a call.
    replies = [_THOUGHTFUL_REPLY, replace(_CALLING_REPLY, thought=_THOUGHT)]
    reply_with_everything = replace(_THOUGHTFUL_REPLY, calls=(_CALL,))
    for key in _THOUGHT_KEYS:
        candidate = replace(dialect, thought_key=key)
        if any(_renders_all(family, candidate, [reply], _THOUGHT) for reply in replies):
            renders_everything = _renders_all(family, candidate, [reply_with_everything], _THOUGHT, _TEXT)
            return replace(candidate, writes_thought_beside_both=renders_everything)
    return dialect


def _probe_thought_marks(family: Family, dialect: Dialect) -> ThoughtMarks:
    """Find the strings that a template writes around a thought, by rendering a reply with a thought and one without.

    If the template renders no thought, the marks are guessed from its source and the tokenizer.
    """
    prompt = without_switch(_render_after_question(family, dialect, [], add_generation_prompt=True))
    plain_chat = _render_after_question(family, dialect, [_PLAIN_REPLY])
    thoughtful_chat = _render_after_question(family, dialect, [_THOUGHTFUL_REPLY])
    if plain_chat.startswith(prompt) and thoughtful_chat.startswith(prompt):
        # With a thought, the reply is: opening, thought, closing, before_text, text. Without one: before_text, text.
        opening, has_thought, after_thought = thoughtful_chat.removeprefix(prompt).partition(_THOUGHT)
        between_thought_and_text, has_text, _ = after_thought.partition(_TEXT)
        plain_reply = without_empty_thought(plain_chat.removeprefix(prompt))
        before_text, _, _ = plain_reply.partition(_TEXT)
        closing = between_thought_and_text.removesuffix(before_text)
        if has_thought and has_text and opening.strip() and closing.strip():
            return ThoughtMarks(opening, closing, before_text)
    return _guess_thought_marks(family)


def _guess_thought_marks(family: Family) -> ThoughtMarks:
    """Return the first known thought marks that the template's source or the tokenizer contains, or else <think>.

    The tokenizer counts only for marks that are channels, such as gpt-oss's, which consist of control tokens.
    """
    source = template_source(family)
    for marks in KNOWN_MARKS:
        if marks.opener in source:
            return marks
        first_tag = marks.opener.partition(">")[0] + ">"
        if marks in CONTROL_TOKEN_MARKS and family.control_tokens.occur_in(first_tag):
            return marks
    return THINK_MARKS


def _renders_all(family: Family, dialect: Dialect, messages: Sequence[Message], *markers: str) -> bool:
    """Return whether all `markers` appear in the text that the template renders for a question and `messages`."""
    options = {"tools": [_TOOL]} if dialect.takes_tools else {}
    rendered = _render_after_question(family, dialect, messages, **options)
    return all(marker in rendered for marker in markers)


def _render_after_question(family: Family, dialect: Dialect, messages: Sequence[Message], **options: Any) -> str:
    """Render a trial question followed by `messages`, or return an empty string if the template rejects that chat."""
    return _try_render(family, dialect, [*TRIAL_VIEW.messages, *messages], **options)


def _try_render(family: Family, dialect: Dialect, messages: Sequence[Message], **options: Any) -> str:
    """Render `messages` with the chat template, or return an empty string if the template rejects them."""
    try:
        return call_template(family, dialect.turns(family, messages), **options)
    except UserError:
        return ""
