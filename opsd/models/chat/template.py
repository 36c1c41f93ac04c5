"""Thin wrappers around a model's chat template and tokenizer."""

from typing import Any

import jinja2

from opsd.errors import as_user_error
from opsd.models.families.base import Family
from opsd.types import Message, View

# The smallest possible chat, for probing a template.
TRIAL_VIEW = View((Message("user", ("?",)),), ())
# A tokenizer needs hundreds of bytes for each character, and aborts the process if it cannot allocate them. So a text
# with more characters than this is first measured in chunks.
_CHUNK_CHARACTERS = 100_000


def call_template(family: Family, turns: list[dict[str, Any]], **options: Any) -> str:
    """Apply the chat template to `turns` with the model's `chat_template_kwargs`, which `options` override.

    Raises:
        UserError: If the template rejects the chat.
    """
    with as_user_error("the chat template refuses the prompt", jinja2.TemplateError, TypeError, ValueError):
        return family.apply_chat_template(turns, **{**family.template_kwargs, **options})


def template_source(family: Family) -> str:
    """Return the Jinja source of the chat template in use, which `chat_template_kwargs` can override."""
    return str(family.template_kwargs.get("chat_template", family.processor.chat_template))


def is_far_too_long(family: Family, text: str, max_tokens: int | None = None) -> bool:
    """Return whether a text is both too large to tokenize in one call and longer than `max_tokens`.

    `max_tokens` defaults to the model's context length.
    """
    if max_tokens is None:
        max_tokens = family.context_length
    return len(text) > _CHUNK_CHARACTERS and len(tokenize(family, text, max_tokens)) > max_tokens


def tokenize(family: Family, text: str, max_tokens: int | None = None) -> list[int]:
    """Tokenize a text without adding special tokens.

    A huge text is first tokenized in chunks. As soon as those clearly exceed `max_tokens`, which defaults to the
    model's context length, the ids so far are returned. They only serve to show that the text is too long.
    """
    if len(text) > _CHUNK_CHARACTERS:
        if max_tokens is None:
            max_tokens = family.context_length
        limit = max_tokens + 1000  # each cut between chunks can add an id or two
        ids: list[int] = []
        for start in range(0, len(text), _CHUNK_CHARACTERS):
            ids += family.tokenizer.encode(text[start : start + _CHUNK_CHARACTERS], add_special_tokens=False)
            if len(ids) > limit:
                return ids
    return family.tokenizer.encode(text, add_special_tokens=False)
