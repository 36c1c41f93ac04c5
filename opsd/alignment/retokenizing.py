"""The conversion of a sample to a teacher's tokens, and the alignment of those with the student's by byte offsets."""

import json
import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import groupby
from typing import Any

import numpy as np
from tokenizers import Tokenizer, models, normalizers

from opsd.alignment.spellings import SPACE_MARK, STOP, Scheme, Spellings, spell
from opsd.models import Family
from opsd.types import Alignment, Completion

_NO_TOKEN = -1  # stands in for an id, at a byte that the teacher has no token for
_INVALID_BYTES = re.compile("([\udc80-\udcff]+)")  # bytes that are not valid UTF-8, as `surrogateescape` decodes them
_NO_PREFIX_SETTINGS = {"add_prefix_space": False, "prepend_scheme": "never"}


class Retokenizer:
    """An encoder of exactly the bytes that the student sampled into a teacher's ids. They need not be valid UTF-8.

    Attributes:
        student: The bytes of each of the student's tokens.
        teacher: The bytes of each of the teacher's tokens.
    """

    def __init__(self, student: Spellings, teacher: Spellings, teacher_family: Family) -> None:
        self.student = student
        self.teacher = teacher
        self._tokenizer = _verbatim_tokenizer(teacher_family, teacher.scheme)

        # The teacher's added tokens and the symbols for control tokens are matched whole, before any text is split.
        added_spellings = [spelling for spelling, token_id in teacher.ids.items() if token_id in teacher.added_ids]
        alternatives = [re.escape(spelling) for spelling in sorted(added_spellings, key=len, reverse=True)]
        alternatives.append("[^\x00-\xff]")  # any symbol, which is a character beyond the bytes
        self._whole_tokens = re.compile("({})".format("|".join(alternatives)))

        self._can_encode = lru_cache(maxsize=4096)(lambda character: self.encode_exactly(character) is not None)

    def align(self, student_ids: Sequence[int]) -> Alignment:
        """Encode one turn in the teacher's tokens, and find where each of the student's tokens lies among them."""
        # A piece is one of the teacher's tokens, or a single byte that it has no token for.
        pieces = np.fromiter(self._encode_spelling(self.student.spelling_of(student_ids)), np.int64)
        is_token = pieces != _NO_TOKEN
        if not is_token.any():
            return self._unscored_alignment(len(student_ids))

        # The byte offsets of the teacher's tokens, and of the bytes that it skips.
        piece_lengths = np.ones_like(pieces)
        piece_lengths[is_token] = _byte_lengths(self.teacher, pieces[is_token].tolist())
        piece_ends = piece_lengths.cumsum()
        teacher_ends = piece_ends[is_token]  # [teacher tokens]
        teacher_starts = teacher_ends - piece_lengths[is_token]
        skipped_bytes = piece_ends[~is_token] - 1

        # The byte offsets of the student's tokens. One is scored if it has bytes and the teacher skips none of them.
        student_lengths = _byte_lengths(self.student, student_ids)  # [student tokens]
        student_ends = student_lengths.cumsum()
        student_starts = student_ends - student_lengths
        skips_no_byte = skipped_bytes.searchsorted(student_starts) == skipped_bytes.searchsorted(student_ends)
        is_read = (student_lengths > 0) & skips_no_byte

        # Multiplying by a mask sets the other entries to 0, which keeps them valid as indices.
        first_rows = teacher_ends.searchsorted(student_starts, side="right") * is_read
        last_rows = teacher_ends.searchsorted(student_ends) * is_read
        ends_inside_row = is_read & (student_ends < teacher_ends[last_rows])
        return Alignment(
            teacher_ids=pieces[is_token],
            is_read=is_read,
            rows=first_rows,
            offsets=(student_starts - teacher_starts[first_rows]) * is_read,
            last_rows=last_rows,
            last_offsets=(student_ends - teacher_starts[last_rows]) * ends_inside_row,
        )

    def encode_exactly(self, text: str) -> Completion | None:
        """Encode a text with the teacher's tokenizer, or return None if the ids would not give back the same bytes."""
        ids = tuple(self._tokenizer.encode(text).ids)
        fits_lm_head = max(ids, default=0) < len(self.teacher.by_id)
        if fits_lm_head and self.teacher.spelling_of(ids) == spell(text):
            return ids
        return None

    def _encode_spelling(self, spelling: str) -> Iterator[int]:
        """Yield the teacher's ids for a string of bytes and symbols, with `_NO_TOKEN` for any that has no id."""
        # Both patterns have one capturing group, so `split` returns their matches at the odd positions.
        for position, stretch in enumerate(self._whole_tokens.split(spelling)):
            is_whole_token = position % 2 == 1
            if is_whole_token:
                yield self.teacher.ids.get(stretch, _NO_TOKEN)
                continue

            text = stretch.encode("latin-1").decode(errors="surrogateescape")
            for part_position, part in enumerate(_INVALID_BYTES.split(text)):
                is_invalid_utf8 = part_position % 2 == 1
                if is_invalid_utf8:
                    yield from self._encode_bytes(part)
                else:
                    yield from self._encode_text(part)

    def _encode_text(self, text: str) -> Iterator[int]:
        """Yield the teacher's ids for valid text. Characters that its tokenizer would alter go byte by byte."""
        ids = self.encode_exactly(text)
        if ids is not None:
            yield from ids
            return
        for _, characters in groupby(text, self._can_encode):
            run = "".join(characters)
            yield from self.encode_exactly(run) or self._encode_bytes(run)

    def _encode_bytes(self, text: str) -> list[int]:
        """Return the teacher's single-byte token for each byte of a text, or `_NO_TOKEN` where it has none."""
        return [self.teacher.ids.get(chr(byte), _NO_TOKEN) for byte in text.encode(errors="surrogateescape")]

    def _unscored_alignment(self, token_count: int) -> Alignment:
        """Return the alignment of a turn of which the teacher can encode nothing, so that none of it has a loss.

        The teacher still gets one filler id, since a turn must not be empty.
        """
        zeros = np.zeros(token_count, np.int64)
        filler_id = self.teacher.ids.get(STOP, 0)
        return Alignment(
            teacher_ids=np.array([filler_id]),
            is_read=np.zeros(token_count, bool),
            rows=zeros,
            offsets=zeros,
            last_rows=zeros,
            last_offsets=zeros,
        )


def _byte_lengths(spellings: Spellings, ids: Sequence[int]) -> np.ndarray:
    """Return the length of each token's spelling, as [ids]. It uses `map`, so that no Python code runs per token."""
    token_spellings = map(spellings.by_id.__getitem__, ids)
    return np.fromiter(map(len, token_spellings), np.int64)


def _verbatim_tokenizer(family: Family, scheme: Scheme) -> Any:
    """Copy a model's tokenizer without normalization, prefix space or added tokens, so that it never alters a text."""

    def disable_prefix_space(step: dict[str, Any]) -> dict[str, Any]:
        return {key: _NO_PREFIX_SETTINGS.get(key, value) for key, value in step.items()}

    # Nested pre-tokenizer steps can be edited only as JSON. A vocabulary would take seconds to serialize, so the
    # pre-tokenizer is edited inside an empty tokenizer, and the vocabulary is attached afterwards.
    backend = family.tokenizer.backend_tokenizer
    empty_tokenizer = Tokenizer(models.BPE())
    with family.control_tokens.original_tokenizer():
        empty_tokenizer.pre_tokenizer = backend.pre_tokenizer
    definition = json.loads(empty_tokenizer.to_str(), object_hook=disable_prefix_space)
    tokenizer = Tokenizer.from_str(json.dumps(definition))
    tokenizer.model = backend.model

    if scheme is Scheme.SENTENCEPIECE:
        tokenizer.normalizer = normalizers.Replace(" ", SPACE_MARK)
    return tokenizer
