"""Divides a decoded reply into thoughts, words and calls.

transformers' parser reads one call at a time here. Given a whole reply, it would lose all calls for one that is broken,
and take some that were cut off for whole ones.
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

Tools = Sequence[Mapping[str, Any]]  # their schemas

_THINK_TAG = re.compile("</?think>")
_ONLY_CLOSING_TAGS = re.compile(r"(?:\s|</[^<>]+>)*")
_NAME_IN_BROKEN_CALL = re.compile(r"""["']name["']\s*:\s*["']([\w.-]{1,64})["']|([\w.-]{1,64})\(""")
_USABLE_NAME = re.compile(r"[\w.-]{1,64}")
_UNKNOWN_NAME = "unknown"
_CUT_OFF = "it is not closed"


class Kind(Enum):
    THOUGHT = auto()
    WORDS = auto()
    CALLS = auto()


@dataclass(frozen=True)
class Stretch:
    kind: Kind
    text: str  # as it was written, with its tags
    calls: tuple[Call, ...] = ()


class _UnreadableCallError(Exception):
    """Its message is for the model to read."""


def divide(reply: str, call_format: CallFormat | None, tools: Tools) -> list[Stretch]:
    """Divide a reply whose thoughts have <think> tags. The stretches add up to it. Without a format, none is a call."""
    stretches: list[Stretch] = []
    rest = reply
    while rest:
        tag = _THINK_TAG.search(rest)
        beginning = call_format.beginning.search(rest) if call_format else None
        if call_format and beginning and not (tag and tag.start() < beginning.start()):
            found = [
                Stretch(Kind.WORDS, rest[: beginning.start()]),
                _read_calls(rest[beginning.start() :], call_format, tools),
            ]
        elif tag and tag[0] == "<think>":
            thought, closer, _ = rest[tag.start() :].partition("</think>")
            found = [Stretch(Kind.WORDS, rest[: tag.start()]), Stretch(Kind.THOUGHT, thought + closer)]
        else:
            found = [Stretch(Kind.WORDS, rest[: tag.end()] if tag else rest)]
        stretches += [stretch for stretch in found if stretch.text]
        rest = rest[sum(len(stretch.text) for stretch in found) :]
        if tag and found[-1].kind is Kind.WORDS and _closes_unopened_thought(reply, stretches):
            stretches = [Stretch(Kind.THOUGHT, reply[: len(reply) - len(rest)])]
    return stretches


def _closes_unopened_thought(reply: str, stretches: Sequence[Stretch]) -> bool:
    """Return whether the tag that ends these stretches closes a thought that the model began without a tag."""
    thought, _ = split_thought(reply)
    return thought is not None and "".join(stretch.text for stretch in stretches) == thought + "</think>"


def _read_calls(text: str, call_format: CallFormat, tools: Tools) -> Stretch:
    """Read the call with which a text begins. Some formats have a list of calls there."""
    field = call_format.template.fields["tool_calls"]
    beginning = call_format.beginning.match(text)
    assert beginning is not None
    closing = field.close_re.search(text, beginning.end()) if field.close_re else None
    written = text[: closing.end()] if closing else text
    try:
        if field.close_re and not closing:
            raise _UnreadableCallError(_CUT_OFF)
        return Stretch(Kind.CALLS, written, _parsed(written, call_format, tools))
    except _UnreadableCallError as error:
        problem = str(error)
    # A call that lacks its end must not swallow the next one.
    following = call_format.beginning.search(written, beginning.end())
    if following:
        written = written[: following.start()]
        problem = _CUT_OFF
    call = Call(_name_of_broken(written, call_format), "{}", problem=f"The call cannot be read: {problem}.")
    return Stretch(Kind.CALLS, written, (call,))


def _parsed(written: str, call_format: CallFormat, tools: Tools) -> tuple[Call, ...]:
    field = call_format.template.fields["tool_calls"]
    opening = field.open_re.search(written)
    if not opening:
        raise _UnreadableCallError("it does not begin with the name of a tool")
    if field.content == "xml-inline":  # whose parser skips what it cannot read
        body = field.close_re.sub("", written[opening.end() :]) if field.close_re else written[opening.end() :]
        unread = re.sub(field.content_args["tag_pattern"], "", body, flags=re.DOTALL)
        if not _ONLY_CLOSING_TAGS.fullmatch(unread):
            raise _UnreadableCallError("an argument is not in its tags")
    try:
        found = parse_response(written, call_format.template, prefix="", tools=list(tools)).get("tool_calls", [])
        if isinstance(found, str):  # Python's syntax, one call to a line
            listed = re.sub(r"\)\s*\n", "),", found)
            found = parse_content(f"[{listed}]", "python-call-list", {})
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        cause = error.__cause__
        is_bad_json = isinstance(cause, json.JSONDecodeError)
        raise _UnreadableCallError(f"it is not valid JSON: {cause}" if is_bad_json else "it is malformed") from error
    calls = tuple(map(_call, _flattened(found)))
    if not calls:
        raise _UnreadableCallError("it is empty")
    return calls


def _flattened(found: Any) -> list[Any]:
    if isinstance(found, list):
        return [call for item in found for call in _flattened(item)]
    return [found]


def _call(found: Any) -> Call:
    function = found.get("function", found) if isinstance(found, dict) else None
    name = function.get("name") if isinstance(function, dict) else None
    if not (isinstance(function, dict) and isinstance(name, str) and name.strip()):
        raise _UnreadableCallError('it must be an object with a "name" and "arguments"')
    arguments = function.get("arguments", function.get("parameters"))  # Llama's have the second name
    if arguments is None and function.keys() <= {"name", "arguments", "parameters", "type", "id"}:
        arguments = {}
    if not isinstance(arguments, dict):
        raise _UnreadableCallError('its "arguments" must be an object')
    try:
        call = Call(name, json.dumps(arguments, ensure_ascii=False), str(found.get("id") or ""))
        (call.name + call.arguments + call.id).encode()  # JSON can spell half of a letter, which no file can hold
    except (TypeError, ValueError, RecursionError) as error:
        raise _UnreadableCallError("it holds a value that is not valid JSON") from error
    return call


def _name_of_broken(written: str, call_format: CallFormat) -> str:
    """Find a name for a call that cannot be read, since some templates write one above the error."""
    opening = call_format.template.fields["tool_calls"].open_re.search(written)
    name = opening.groupdict().get("name") if opening else None
    if name and _USABLE_NAME.fullmatch(name):
        return str(name)
    found = _NAME_IN_BROKEN_CALL.search(written)
    return (found[1] or found[2]) if found else _UNKNOWN_NAME
