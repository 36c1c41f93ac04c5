"""The `react` reward, which checks whether a reply makes the tool calls that the gold answer lists."""

import json
import re
from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from opsd.data import parse_calls
from opsd.errors import UserError
from opsd.types import Call, Example

_MARKUP = " \t\r*`\"'"
# The start of a call: `Action: search`, where `line` is the rest of that line, or a `<tool_call>` tag.
_CALL = re.compile(r"Action\**:[\s*]*(?P<line>(?:(?!Action Input)[^\n])*)|<tool_call>")
# The label before a call's arguments, such as `**Action Input:**`, with any code fence after it.
_INPUT = re.compile(r"Action Input\**:[\s*`]*(?:json)?")
# A tool's name, such as `get_weather`, `maps.search` or `GET/users`.
_NAME = re.compile(r"\w+(?:(?:[./-]+|::?)\w+)*")


class Action(NamedTuple):
    """One tool call, with its arguments parsed."""

    tool: str
    arguments: dict[str, Any]


def makes_gold_calls(reply: str, example: Example) -> bool:
    """Return whether a reply makes all of the gold tool calls and no others, in any order."""
    expected_actions = gold_actions(example)
    expected_tools = [action.tool for action in expected_actions]
    reply_actions = _parse_actions(reply, expected_tools)
    if Counter(action.tool for action in reply_actions) != Counter(expected_tools):
        return False
    if _gold_calls(example):
        return all(reply_actions.count(action) == expected_actions.count(action) for action in expected_actions)

    # The answer is in SDPO's format. Its grader pools the arguments, and ignores which call each belongs to.
    reply_arguments = _pooled_arguments(reply_actions)
    expected_arguments = _pooled_arguments(expected_actions)
    has_all_expected = all(argument in reply_arguments for argument in expected_arguments)
    return has_all_expected and all(argument in expected_arguments for argument in reply_arguments)


def gold_actions(example: Example) -> list[Action]:
    """Return the tool calls that a correct reply makes.

    They come from an answer that lists `name` and `arguments`, from the row's demonstration, or from an answer in
    SDPO's format, which lists `Action` and `Action_Input`. Any other answer raises a `UserError`.
    """
    if calls := _gold_calls(example):
        return [Action(call.name, json.loads(call.arguments)) for call in calls]
    answer = example.answers[0]
    try:
        return [Action(str(call["Action"]), _parse_arguments(call["Action_Input"])) for call in json.loads(answer)]
    except (ValueError, KeyError, TypeError):
        raise UserError(
            "`answer` should be the JSON text of a list of `Action` and `Action_Input`, or of `name` and `arguments`; "
            f"got {answer!r:.80}"
        ) from None


def _gold_calls(example: Example) -> tuple[Call, ...]:
    """Return the calls that the gold answer lists by `name` and `arguments`, or else those of the demonstration."""
    demonstration_calls = example.demonstration.calls if example.demonstration else ()
    return parse_calls(example.answers[0]) or demonstration_calls


def _parse_arguments(arguments: Any) -> dict[str, Any]:
    """Return a call's arguments as a dict, given a mapping or its JSON text. Anything else gives an empty dict."""
    text = arguments if isinstance(arguments, str) else json.dumps(arguments)
    return _leading_json_object(text)


def _parse_actions(reply: str, known_tools: Collection[str]) -> list[Action]:
    """Parse a reply's tool calls, written as `Action:` and `Action Input:` lines or as JSON in `<tool_call>` tags."""
    openings = list(_CALL.finditer(reply))
    # The text of a call runs up to the start of the next one.
    ends = [opening.start() for opening in openings[1:]] + [len(reply)]
    actions = []
    for opening, end in zip(openings, ends, strict=False):
        if opening["line"] is None:  # a `<tool_call>` tag
            call = _leading_json_object(reply[opening.end() :])
            actions.append(Action(str(call.get("name")), _parse_arguments(call.get("arguments", {}))))
            continue
        input_label = _INPUT.search(reply, opening.end(), end)
        arguments = _leading_json_object(reply[input_label.end() :]) if input_label else {}
        tool = _tool_name(opening["line"], known_tools)
        if tool:
            actions.append(Action(tool, arguments))
    return actions


def _tool_name(line: str, known_tools: Collection[str]) -> str:
    """Return the tool name at the start of an `Action:` line, or an empty string if there is none.

    Some names contain spaces, so a line that equals one of `known_tools` is returned whole.
    """
    text = line.strip(_MARKUP)
    if text in known_tools:
        return text
    name = _NAME.match(text)
    return name[0] if name else ""


def _leading_json_object(text: str) -> dict[str, Any]:
    """Parse the JSON object at the start of a text, and return an empty dict if there is none."""
    try:
        value, _ = json.JSONDecoder().raw_decode(text.lstrip())
    except (ValueError, RecursionError):
        return {}
    return value if isinstance(value, dict) else {}


def _pooled_arguments(actions: Sequence[Action]) -> list[tuple[str, Any]]:
    """Return the (name, value) pairs of the arguments of all the calls, in one list."""
    return [argument for action in actions for argument in action.arguments.items()]
