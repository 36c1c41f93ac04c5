"""The `react` reward: tool calls that are written as `Action:` and `Action Input:` lines."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from opsd.errors import UserError


class Actions(NamedTuple):
    """A reply is right if it has the gold answer's. The arguments of all calls are taken together, as SDPO does."""

    tools: Counter[str]
    arguments: dict[str, Any]


def actions_in(reply: str) -> Actions:
    starts = (found.end() for found in re.finditer(r"Action Input:\s*", reply))
    arguments = dict(item for start in starts for item in _arguments(reply[start:]))
    return Actions(Counter(re.findall(r"Action:\s*(\w+)", reply)), arguments)


def gold_actions(answer: str) -> Actions:
    try:
        calls = [(call["Action"], call["Action_Input"]) for call in json.loads(answer)]
        written = (given if isinstance(given, str) else json.dumps(given) for _, given in calls)
        return Actions(Counter(tool for tool, _ in calls), dict(item for text in written for item in _arguments(text)))
    except (ValueError, KeyError, TypeError):
        raise UserError(
            f"`answer` should be the JSON text of a list of `Action` and `Action_Input`, and is {answer!r:.80}"
        ) from None


def _arguments(text: str) -> Iterator[tuple[str, Any]]:
    """Of the JSON object that opens `text`, if one does."""
    with suppress(ValueError, RecursionError):
        if isinstance(found := json.JSONDecoder().raw_decode(text.lstrip())[0], dict):
            yield from found.items()
