"""The thinking switch: the end of a prompt that opens the reply's thought, or closes it before it can begin."""

import re
from dataclasses import dataclass
from enum import Enum, auto

from opsd.data import HARMONY_MARKS, SWITCHABLE_MARKS


class Thinking(Enum):
    """Whether a prompt makes the model think before it replies."""

    FREE = auto()  # the model chooses
    OPENED = auto()  # the prompt ends inside a thought
    OFF = auto()  # the prompt ends after an empty thought


@dataclass(frozen=True)
class Switch:
    """The thinking mode that a prompt sets, and the text at its end that sets it."""

    thinking: Thinking
    text: str = ""


_OPENERS = "|".join(re.escape(marks.opener) for marks in SWITCHABLE_MARKS)
_CLOSERS = "|".join(re.escape(marks.closer) for marks in SWITCHABLE_MARKS)
_EMPTY_THOUGHT = rf"(?:(?:{_OPENERS})\s*)?(?:{_CLOSERS})\s*"  # DeepSeek and GLM write the closing tag alone
_ENDS_OPENED = re.compile(rf"(?:{_OPENERS}|{re.escape(HARMONY_MARKS.opener)})\s*\Z")
_ENDS_CLOSED = re.compile(rf"(?:{_EMPTY_THOUGHT}|{re.escape(HARMONY_MARKS.before_text)})\Z")
_STARTS_EMPTY = re.compile(rf"\s*(?:{_EMPTY_THOUGHT}|(?:{_OPENERS})\s*)")  # Nemotron Nano 2 writes the opening alone
_LONGEST_SWITCH = 200  # characters


def switch_of(prompt: str) -> Switch:
    """Detect whether a rendered generation prompt ends by opening a thought, by closing an empty one, or neither."""
    ending = prompt[-_LONGEST_SWITCH:]
    opened = _ENDS_OPENED.search(ending)
    if opened:
        return Switch(Thinking.OPENED, opened[0])
    closed = _ENDS_CLOSED.search(ending)
    if closed:
        return Switch(Thinking.OFF, closed[0])
    return Switch(Thinking.FREE)


def without_switch(prompt: str) -> str:
    """Remove the opened or empty thought with which a rendered generation prompt ends, if it has one."""
    return prompt.removesuffix(switch_of(prompt).text)


def without_empty_thought(reply: str) -> str:
    """Remove the empty thought that some templates put before a reply that has no thought."""
    empty_thought = _STARTS_EMPTY.match(reply)
    return reply[empty_thought.end() :] if empty_thought else reply
