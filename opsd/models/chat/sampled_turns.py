"""Reads a sampled turn of an episode: its text, and the calls in it."""

import re

from opsd.data import parse_calls
from opsd.models.chat.replies import read_replies
from opsd.models.families.base import Family
from opsd.types import Exchange, Message, Prompt, Trajectory, View


def read_turn(family: Family, view: View, before: Prompt, turn: Trajectory, is_first: bool) -> Exchange:
    """Read a turn. `view` is that of the prompt, and `before` is the prompt or observation that it follows."""
    (text,) = (
        read_replies(family, view, before, [turn]).texts
        if is_first or not view.images
        else (family.tokenizer.decode(turn.ids, skip_special_tokens=True),)
    )
    found = re.findall("<tool_call>(.*?)</tool_call>", text, re.DOTALL) if view.tools else []
    calls = tuple(call for written in found for call in parse_calls(written))
    return Exchange(turn.ids, turn.finish_reason, text, Message("assistant", (text,), calls=calls))
