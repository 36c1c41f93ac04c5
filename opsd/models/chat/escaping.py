"""Escaping the output of a tool or an environment, so that it is tokenized as ordinary text.

A row may use tags such as <tool_call> on purpose, so only its control tokens are escaped. An observation comes from
outside, and must not produce any of the tokens that give a chat its structure.
"""

import re
from collections import defaultdict
from dataclasses import replace
from functools import lru_cache

from opsd.models.chat.template import template_source
from opsd.models.control_tokens import MARKUP
from opsd.models.families.base import Family
from opsd.types import Message

# The Unicode noncharacters that opsd uses as separators and stand-ins, and lone surrogates, which tokenizers reject.
_RESERVED_CHARACTERS = re.compile(r"[\ufdd0-\ufdd4\ud800-\udfff]")
# Added tokens that do not match this, such as Gemma's <table>, are only abbreviations of common text.
_STRUCTURAL_NAME = re.compile("[|\uff5c_]|think|tool|im(?:g|age)|video|audio", re.IGNORECASE)
_LONGEST_TAG = 100  # characters
# Some processors write these while they expand an image, and then turn every occurrence into an image placeholder.
_INTERIM_PLACEHOLDERS = ("<|placeholder|>", "<placeholder>")


def escape_tags(family: Family, text: str) -> str:
    """Escape untrusted text, so that neither the tokenizer nor the processor recognizes a structural tag in it.

    A separator, which produces no token, is inserted after the first character of each tag. One is also appended if
    the text ends with the start of a tag, which the text that follows could complete.
    """
    separator = family.control_tokens.separator
    text = _RESERVED_CHARACTERS.sub("\ufffd", text)
    text = _tag_start_pattern(family).sub(lambda match: match[0] + separator, text)

    tag_prefixes = _tag_prefixes(family)
    ends_inside_tag = any(text[-length:] in tag_prefixes for length in range(1, _LONGEST_TAG))
    return text + separator if ends_inside_tag else text


def escape_message_tags(family: Family, message: Message) -> Message:
    """Apply `escape_tags` to a message's text parts and tool name. A message without parts gets one empty text."""
    parts = tuple(escape_tags(family, part) if isinstance(part, str) else part for part in message.parts)
    return replace(message, parts=parts or ("",), tool_name=escape_tags(family, message.tool_name))


@lru_cache(maxsize=16)
def _tag_start_pattern(family: Family) -> re.Pattern[str]:
    """Compile a pattern that matches the first character of each structural tag.

    The rest of the tag is only a lookahead, so that overlapping tags are all found.
    """
    endings_by_first_character = defaultdict(list)
    for tag in sorted(_structural_tags(family)):
        endings_by_first_character[tag[0]].append(re.escape(tag[1:]))

    branches = []
    for first_character, endings in endings_by_first_character.items():
        lookahead = "|".join(endings)
        branches.append(f"{re.escape(first_character)}(?={lookahead})")
    return re.compile("|".join(branches) or "(?!)")  # without tags, a pattern that never matches


@lru_cache(maxsize=16)
def _tag_prefixes(family: Family) -> frozenset[str]:
    """Return every incomplete beginning of a structural tag."""
    return frozenset(tag[:length] for tag in _structural_tags(family) for length in range(1, len(tag)))


def _structural_tags(family: Family) -> set[str]:
    """Return the strings that give a model's chats their structure.

    They are its special tokens, its added tokens that mark thoughts, tools or turns, and its markers for media.
    """
    source = template_source(family)
    tags = set()
    for token_id, token in family.tokenizer.added_tokens_decoder.items():
        text = token.content
        is_in_template = text in source or text.replace("/", "") in source
        is_structural_markup = MARKUP.fullmatch(text) and (is_in_template or _STRUCTURAL_NAME.search(text))
        if token.special or token_id in family.control_tokens.ids or is_structural_markup:
            tags.add(text)

    if family.modalities:
        # A processor searches the text for its media markers, which need not be tokens.
        markers = [getattr(family.processor, f"{kind}_token", None) for kind in ("image", "video", "audio")]
        tags |= {str(marker) for marker in markers if marker}
        tags |= set(_INTERIM_PLACEHOLDERS)
    return {tag for tag in tags if len(tag) > 1}
