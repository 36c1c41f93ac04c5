"""The spellings of tokens, which write any vocabulary in one alphabet so that two vocabularies can be compared.

A token's spelling is a string with one character for each of its bytes, as Latin-1 decodes them. The characters beyond
those 256 are symbols. They stand for tokens that are matched by meaning, such as stop tokens. No text contains them.
"""

import re
from collections.abc import Collection
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from transformers.convert_slow_tokenizer import bytes_to_unicode

from opsd.errors import UserError
from opsd.models import Family, thought_tags

STOP = chr(256)  # the symbol for any token that ends a reply
SPACE_MARK = "▁"  # how SentencePiece writes a space

_BYTE_TOKEN = re.compile("<0x([0-9A-F]{2})>")  # how SentencePiece writes a single byte
# A byte-level vocabulary writes each byte as a printable character. This maps those characters' code points back.
_BYTE_OF_CHARACTER = {ord(character): byte for byte, character in bytes_to_unicode().items()}


class Scheme(Enum):
    """The way in which a vocabulary writes the bytes of its tokens."""

    BYTE_LEVEL = auto()
    SENTENCEPIECE = auto()


@dataclass(frozen=True, eq=False)
class Spellings:
    """The spelling of every token of one vocabulary: its bytes, or a symbol for its meaning.

    Attributes:
        scheme: How the vocabulary writes bytes.
        by_id: Each token's spelling. It is empty for a token that can have no counterpart in another vocabulary.
        ids: The id for each spelling. Of several tokens with one spelling, it has the one that the tokenizer produces.
        added_ids: The added tokens, which a tokenizer finds in a text before it splits the rest.
    """

    scheme: Scheme
    by_id: list[str]
    ids: dict[str, int]
    added_ids: frozenset[int]

    def spelling_of(self, ids: Collection[int]) -> str:
        """Return the concatenated spellings of these tokens."""
        return "".join(map(self.by_id.__getitem__, ids))


def spell(text: str) -> str:
    """Return a text's spelling: a string with one character for each of its UTF-8 bytes."""
    return text.encode().decode("latin-1")


def spell_pair(
    student: Family, teacher: Family, student_stop_ids: Collection[int] = (), teacher_stop_ids: Collection[int] = ()
) -> tuple[Spellings, Spellings]:
    """Spell the student's and the teacher's vocabularies so that tokens with the same meaning have the same spelling.

    Ordinary tokens are spelled by their bytes. Stop tokens all become `STOP`, which is encoded for the teacher as the
    first of `teacher_stop_ids`. Control tokens and think tags are matched between the two models where possible.

    Returns:
        The student's spellings, and the teacher's.
    """
    student_controls = _control_token_ids(student, student_stop_ids)
    teacher_controls = _control_token_ids(teacher, teacher_stop_ids)

    # A control token that both models have gets a symbol of its own. One that only the student has keeps its text. One
    # that only the teacher has gets an empty spelling, since text must never turn into it.
    student_overrides: dict[int, str] = {}
    teacher_overrides = dict.fromkeys(teacher_controls.values(), "")
    shared_controls = sorted(student_controls.keys() & teacher_controls.keys())
    for offset, text in enumerate(shared_controls, start=1):
        symbol = chr(ord(STOP) + offset)
        student_overrides[student_controls[text]] = symbol
        teacher_overrides[teacher_controls[text]] = symbol

    # If the models mark thoughts with different tags, the one that is a single token is spelled like the other.
    student_added = student.tokenizer.get_added_vocab()
    teacher_added = teacher.tokenizer.get_added_vocab()
    for student_tag, teacher_tag in zip(thought_tags(student), thought_tags(teacher), strict=True):
        if student_tag == teacher_tag:
            continue
        if teacher_tag in teacher_added:
            teacher_overrides[teacher_added[teacher_tag]] = spell(student_tag)
        elif student_tag in student_added:
            student_overrides[student_added[student_tag]] = spell(teacher_tag)

    student_spellings = _spell_vocabulary(student, student_overrides, student_stop_ids)
    teacher_spellings = _spell_vocabulary(teacher, teacher_overrides, teacher_stop_ids)
    return student_spellings, teacher_spellings


def spell_alone(family: Family) -> Spellings:
    """Spell one vocabulary without matching it to another, so that each control token is spelled as its text."""
    return _spell_vocabulary(family, overrides={}, stop_ids=())


def scheme_of(tokenizer: Any) -> Scheme:
    """Detect from its pre-tokenizer and decoder whether a tokenizer is byte-level or SentencePiece.

    Raises:
        UserError: If it is neither, as with WordPiece.
    """
    backend = tokenizer.backend_tokenizer
    steps_json = ""
    for step in (backend.pre_tokenizer, backend.decoder):
        if step is not None:
            steps_json += step.__getstate__().decode()
    if '"ByteLevel"' in steps_json:
        return Scheme.BYTE_LEVEL
    if SPACE_MARK in steps_json:
        return Scheme.SENTENCEPIECE
    raise UserError(f"its {type(backend.model).__name__} vocabulary is neither byte-level nor SentencePiece's")


def _control_token_ids(family: Family, stop_ids: Collection[int]) -> dict[str, int]:
    """Map the text of each of a model's control tokens to its id, leaving out stop tokens and media placeholders."""
    control_ids = family.control_tokens.ids - {*stop_ids, *family.placeholder_ids}
    return {text: token_id for text, token_id in family.tokenizer.get_added_vocab().items() if token_id in control_ids}


def _spell_vocabulary(family: Family, overrides: dict[int, str], stop_ids: Collection[int]) -> Spellings:
    """Spell every token that the model's LM head has a row for.

    Args:
        family: The model's family, with its tokenizer.
        overrides: The spellings of the tokens that are not to be spelled by their bytes, by id.
        stop_ids: The ids to spell as `STOP`. The first of them is the one that `STOP` maps back to.
    """
    tokenizer = family.tokenizer
    scheme = scheme_of(tokenizer)
    added_ids = frozenset(tokenizer.added_tokens_decoder)
    # A stop token that is ordinary text, such as a newline, stays text.
    added_stop_ids = [token_id for token_id in stop_ids if token_id in added_ids]
    overrides = overrides | dict.fromkeys(added_stop_ids, STOP) | dict.fromkeys(family.placeholder_ids, "")

    tokens_by_id = {token_id: token for token, token_id in tokenizer.get_vocab().items()}
    width = min(max(tokens_by_id) + 1, family.text_config.vocab_size)
    spellings = [""] * width
    byte_token_ids = set()
    for token_id in tokens_by_id.keys() & range(width):
        token = tokens_by_id[token_id]
        if token_id in overrides:
            spellings[token_id] = overrides[token_id]
        elif scheme is Scheme.BYTE_LEVEL:
            spellings[token_id] = spell(token) if token_id in added_ids else _spell_byte_level(token)
        elif match := _BYTE_TOKEN.fullmatch(token):
            spellings[token_id] = chr(int(match[1], 16))
            byte_token_ids.add(token_id)
        else:
            spellings[token_id] = spell(token.replace(SPACE_MARK, " "))

    # Of several tokens with one spelling, the last in this order wins. Byte tokens lose, because SentencePiece has both
    # `A` and `<0x41>` and never produces the latter. Then overridden tokens win, and then lower ids.
    def priority(token_id: int) -> tuple[bool, bool, int]:
        return token_id not in byte_token_ids, token_id in overrides, -token_id

    order = sorted(range(width), key=priority)
    if added_stop_ids and added_stop_ids[0] < width:
        order.append(added_stop_ids[0])
    ids_by_spelling = {spellings[token_id]: token_id for token_id in order if spellings[token_id]}
    return Spellings(scheme, spellings, ids_by_spelling, added_ids - byte_token_ids)


def _spell_byte_level(token: str) -> str:
    """Convert a byte-level vocabulary's token from its printable alphabet back to one character for each byte.

    A token with characters outside that alphabet counts as plain text, as it does for the tokenizer's decoder.
    """
    is_in_alphabet = _BYTE_OF_CHARACTER.keys() >= set(map(ord, token))
    return token.translate(_BYTE_OF_CHARACTER) if is_in_alphabet else spell(token)
