"""Writes what joins two turns of an episode, without writing any earlier turn again."""

from dataclasses import replace

from opsd.models.chat.prompts import invitation
from opsd.models.chat.template import TRIAL_VIEW
from opsd.models.families.base import Family
from opsd.types import Exchange, Message, View

_STAND_IN = "\ufdd3"


def write_observation(family: Family, view: View, exchange: Exchange) -> str:
    """Write the text that follows a turn's sampled ids, up to where the model goes on."""
    assert exchange.observation is not None
    messages = (*TRIAL_VIEW.messages, Message("assistant", (_STAND_IN,)), *exchange.observation.messages)
    following = invitation(family, replace(TRIAL_VIEW, messages=messages)).partition(_STAND_IN)[2]
    last = exchange.ids[-1]
    return following.removeprefix(family.tokenizer.decode([last]) if last in family.control_tokens.ids else "")
