"""The calls into a model's chat template and tokenizer."""

from typing import Any

import jinja2

from opsd.errors import as_user_error
from opsd.models.families.base import Family
from opsd.types import Message, View

TRIAL_VIEW = View((Message("user", ("?",)),), ())
_PIECE = 100_000  # characters. A tokenizer needs hundreds of bytes for each, and aborts where it cannot have them.


def call_template(family: Family, turns: list[dict[str, Any]], **options: Any) -> str:
    with as_user_error("the chat template refuses the prompt", jinja2.TemplateError, TypeError, ValueError):
        return family.write(turns, **{**family.template_kwargs, **options})


def template_source(family: Family) -> str:
    return str(family.template_kwargs.get("chat_template", family.processor.chat_template))


def is_far_too_long(family: Family, text: str, room: int | None = None) -> bool:
    """Return whether a text has more ids than there is room for, and must not be tokenized in one piece."""
    room = family.context_length if room is None else room
    return len(text) > _PIECE and len(tokenize(family, text, room)) > room


def tokenize(family: Family, text: str, room: int | None = None) -> list[int]:
    """Return a text's ids. For one that is far past `room`, or the model's context, return only enough to show that."""
    if len(text) > _PIECE:
        most = (family.context_length if room is None else room) + 1000  # each cut between pieces can add an id or two
        ids: list[int] = []
        for start in range(0, len(text), _PIECE):
            ids += family.tokenizer.encode(text[start : start + _PIECE], add_special_tokens=False)
            if len(ids) > most:
                return ids
    return family.tokenizer.encode(text, add_special_tokens=False)
