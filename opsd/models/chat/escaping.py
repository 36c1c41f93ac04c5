"""Keeps what a tool or an environment wrote from being read as anything but letters.

A row may use tags such as <tool_call> on purpose, so only its control tokens are changed. An observation comes from
outside, and may use none of the tokens that give a chat its structure.
"""

import re
from collections import defaultdict
from dataclasses import replace
from functools import lru_cache

from opsd.models.chat.template import template_source
from opsd.models.control_tokens import MARKUP
from opsd.models.families.base import Family
from opsd.types import Message

# The noncharacters that opsd uses as breaks and stand-ins, and the halves of letters, which a tokenizer refuses.
_RESERVED = re.compile(r"[\ufdd0-\ufdd4\ud800-\udfff]")
# Other added tokens, such as Gemma's <table>, are only a short way to write common text.
_STRUCTURAL_NAME = re.compile("[|\uff5c_]|think|tool|im(?:g|age)|video|audio", re.IGNORECASE)
_LONGEST_TAG = 100  # characters
# Some processors write these while they expand an image, and then turn every one that they find into a placeholder.
_INTERIM_PLACEHOLDERS = ("<|placeholder|>", "<placeholder>")


def as_letters(family: Family, text: str) -> str:
    """Change a text so that neither the tokenizer nor the processor finds a tag in it, alone or with what follows."""
    separator = family.control_tokens.separator
    text = _RESERVED.sub("\ufffd", text)
    text = _tag_starts(family).sub(lambda first_letter: first_letter[0] + separator, text)
    unfinished_tags = _unfinished_tags(family)
    if any(text[-length:] in unfinished_tags for length in range(1, _LONGEST_TAG)):  # the next part could finish it
        return text + separator
    return text


def message_as_letters(family: Family, message: Message) -> Message:
    parts = tuple(as_letters(family, part) if isinstance(part, str) else part for part in message.parts)
    return replace(message, parts=parts or ("",), tool_name=as_letters(family, message.tool_name))


@lru_cache(maxsize=16)
def _tag_starts(family: Family) -> re.Pattern[str]:
    """Compile a pattern for the first letter of each tag. It matches no more, so that overlapping tags are found."""
    endings = defaultdict(list)
    for tag in sorted(_tags(family)):
        endings[tag[0]].append(re.escape(tag[1:]))
    branches = [f"{re.escape(first)}(?={'|'.join(rests)})" for first, rests in endings.items()]
    return re.compile("|".join(branches) or "(?!)")


@lru_cache(maxsize=16)
def _unfinished_tags(family: Family) -> frozenset[str]:
    return frozenset(tag[:length] for tag in _tags(family) for length in range(1, len(tag)))


def _tags(family: Family) -> set[str]:
    source = template_source(family)
    tags = set()
    for number, token in family.tokenizer.added_tokens_decoder.items():
        text = token.content
        is_named = text in source or text.replace("/", "") in source or _STRUCTURAL_NAME.search(text)
        if token.special or number in family.control_tokens.ids or (MARKUP.fullmatch(text) and is_named):
            tags.add(text)
    if family.takes:
        # A processor searches the text for its markers, which need not be tokens.
        markers = [getattr(family.processor, f"{kind}_token", None) for kind in ("image", "video", "audio")]
        tags |= {str(marker) for marker in markers if marker}
        tags |= set(_INTERIM_PLACEHOLDERS)
    return {tag for tag in tags if len(tag) > 1}
