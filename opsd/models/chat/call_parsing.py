"""Splitting a decoded reply into thoughts, text and tool calls.

transformers' parser is given one call at a time. On a whole reply, it would lose all calls if one were broken, and
would accept some truncated calls as complete.
"""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from transformers.utils.chat_parsing import parse_response
from transformers.utils.chat_parsing.content_parsers import parse_content

from opsd.data import split_thought
from opsd.models.chat.call_formats import CallFormat
from opsd.types import Call

ToolSchemas = Sequence[Mapping[str, Any]]

_THINK_TAG = re.compile("</?think>")
_ONLY_CLOSING_TAGS = re.compile(r"(?:\s|</[^<>]+>)*")
_NAME_IN_BROKEN_CALL = re.compile(r"""["']name["']\s*:\s*["']([\w.-]{1,64})["']|([\w.-]{1,64})\(""")
_USABLE_NAME = re.compile(r"[\w.-]{1,64}")
_UNKNOWN_NAME = "unknown"
_NOT_CLOSED = "it is not closed"


class SpanKind(Enum):
    """What a span of a reply contains."""

    THOUGHT = auto()
    TEXT = auto()  # neither a thought nor a call
    CALLS = auto()


@dataclass(frozen=True)
class ReplySpan:
    """A contiguous part of a reply that is a thought, ordinary text, or one block of tool calls."""

    kind: SpanKind
    text: str  # as the model wrote it, including its tags
    calls: tuple[Call, ...] = ()


class _UnreadableCallError(Exception):
    """A tool call that cannot be parsed. The message is shown to the model."""


def split_reply(reply: str, call_format: CallFormat | None, tools: ToolSchemas) -> list[ReplySpan]:
    """Split a reply into spans of thought, text and tool calls, whose texts concatenate to the reply.

    Args:
        reply: The decoded reply, with its thoughts in <think> tags.
        call_format: How the model writes tool calls. With `None`, nothing is treated as a call.
        tools: The schemas of the available tools, which give the arguments their types.
    """
    spans: list[ReplySpan] = []
    remaining = reply
    while remaining:
        think_tag = _THINK_TAG.search(remaining)
        call_start = call_format.beginning.search(remaining) if call_format else None
        think_tag_is_first = think_tag and call_start and think_tag.start() < call_start.start()

        if call_format and call_start and not think_tag_is_first:
            text_before = ReplySpan(SpanKind.TEXT, remaining[: call_start.start()])
            new_spans = [text_before, _read_call_span(remaining[call_start.start() :], call_format, tools)]
        elif think_tag and think_tag[0] == "<think>":
            text_before = ReplySpan(SpanKind.TEXT, remaining[: think_tag.start()])
            thought, closer, _ = remaining[think_tag.start() :].partition("</think>")
            new_spans = [text_before, ReplySpan(SpanKind.THOUGHT, thought + closer)]
        elif think_tag:  # a </think> without a <think>
            new_spans = [ReplySpan(SpanKind.TEXT, remaining[: think_tag.end()])]
        else:
            new_spans = [ReplySpan(SpanKind.TEXT, remaining)]

        spans += [span for span in new_spans if span.text]
        consumed = sum(len(span.text) for span in new_spans)
        remaining = remaining[consumed:]

        ends_in_lone_closer = think_tag and new_spans[-1].kind is SpanKind.TEXT
        if ends_in_lone_closer and _closes_unopened_thought(reply, spans):
            # Everything so far was a thought, even what looked like a call.
            spans = [ReplySpan(SpanKind.THOUGHT, reply[: len(reply) - len(remaining)])]
    return spans


def _closes_unopened_thought(reply: str, spans: Sequence[ReplySpan]) -> bool:
    """Return whether `spans`, which start `reply`, are exactly a thought that has a </think> but no <think>."""
    thought, _ = split_thought(reply)
    if thought is None:
        return False
    return "".join(span.text for span in spans) == thought + "</think>"


def _read_call_span(text: str, call_format: CallFormat, tools: ToolSchemas) -> ReplySpan:
    """Parse the tool call at the start of `text`, or the list of calls in formats that have one.

    A call that cannot be parsed raises no error. It becomes a `Call` whose `problem` tells the model what is wrong.
    """
    field = call_format.template.fields["tool_calls"]
    beginning = call_format.beginning.match(text)
    assert beginning is not None
    closing = field.close_re.search(text, beginning.end()) if field.close_re else None
    call_text = text[: closing.end()] if closing else text
    try:
        if field.close_re and not closing:
            raise _UnreadableCallError(_NOT_CLOSED)
        return ReplySpan(SpanKind.CALLS, call_text, _parse_calls(call_text, call_format, tools))
    except _UnreadableCallError as error:
        problem = str(error)

    # A call that lacks its closing tag must not swallow the next call.
    next_call = call_format.beginning.search(call_text, beginning.end())
    if next_call:
        call_text = call_text[: next_call.start()]
        problem = _NOT_CLOSED
    name = _guess_tool_name(call_text, call_format)
    broken_call = Call(name, "{}", problem=f"The call cannot be read: {problem}.")
    return ReplySpan(SpanKind.CALLS, call_text, (broken_call,))


def _parse_calls(call_text: str, call_format: CallFormat, tools: ToolSchemas) -> tuple[Call, ...]:
    """Parse one complete block of tool calls, or raise an `_UnreadableCallError` that says what is wrong with it."""
    field = call_format.template.fields["tool_calls"]
    opening = field.open_re.search(call_text)
    if not opening:
        raise _UnreadableCallError("it does not begin with the name of a tool")

    if field.content == "xml-inline":  # transformers' parser for this would silently skip text outside the tags
        body = call_text[opening.end() :]
        if field.close_re:
            body = field.close_re.sub("", body)
        leftover = re.sub(field.content_args["tag_pattern"], "", body, flags=re.DOTALL)
        if not _ONLY_CLOSING_TAGS.fullmatch(leftover):
            raise _UnreadableCallError("an argument is not in its tags")

    try:
        response = parse_response(call_text, call_format.template, prefix="", tools=list(tools))
        raw_calls = response.get("tool_calls", [])
        if isinstance(raw_calls, str):  # Python syntax, with one call on each line
            comma_separated = re.sub(r"\)\s*\n", "),", raw_calls)
            raw_calls = parse_content(f"[{comma_separated}]", "python-call-list", {})
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        if isinstance(error.__cause__, json.JSONDecodeError):
            raise _UnreadableCallError(f"it is not valid JSON: {error.__cause__}") from error
        raise _UnreadableCallError("it is malformed") from error

    calls = tuple(_build_call(raw_call) for raw_call in _flatten(raw_calls))
    if not calls:
        raise _UnreadableCallError("it is empty")
    return calls


def _flatten(value: Any) -> list[Any]:
    """Flatten nested lists into one list. A value that is not a list becomes a list of one."""
    if isinstance(value, list):
        return [leaf for item in value for leaf in _flatten(item)]
    return [value]


def _build_call(raw_call: Any) -> Call:
    """Validate one tool call from transformers' parser and convert it to a `Call`, or raise `_UnreadableCallError`."""
    function = raw_call.get("function", raw_call) if isinstance(raw_call, dict) else None
    name = function.get("name") if isinstance(function, dict) else None
    if not (isinstance(function, dict) and isinstance(name, str) and name.strip()):
        raise _UnreadableCallError('it must be an object with a "name" and "arguments"')

    arguments = function.get("arguments", function.get("parameters"))  # Llama calls them parameters
    # The arguments may be left out, unless an unknown key suggests that the model put them elsewhere.
    if arguments is None and function.keys() <= {"name", "arguments", "parameters", "type", "id"}:
        arguments = {}
    if not isinstance(arguments, dict):
        raise _UnreadableCallError('its "arguments" must be an object')

    try:
        call = Call(name, json.dumps(arguments, ensure_ascii=False), str(raw_call.get("id") or ""))
        # Encoding raises for a lone surrogate, which JSON can express but no UTF-8 file can store.
        (call.name + call.arguments + call.id).encode()
    except (TypeError, ValueError, RecursionError) as error:
        raise _UnreadableCallError("it holds a value that is not valid JSON") from error
    return call


def _guess_tool_name(call_text: str, call_format: CallFormat) -> str:
    """Extract the tool's name from a call that cannot be parsed, or return "unknown".

    A name is needed because some templates write it above the tool's result, which will be the error message.
    """
    opening = call_format.template.fields["tool_calls"].open_re.search(call_text)
    name = opening.groupdict().get("name") if opening else None
    if name and _USABLE_NAME.fullmatch(name):
        return str(name)

    match = _NAME_IN_BROKEN_CALL.search(call_text)
    if match is None:
        return _UNKNOWN_NAME
    return match[1] or match[2]  # as in JSON, or as in a Python call
