"""The positions of the student's tokens among a teacher's, where the two tokenize a sample differently."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np


@dataclass(frozen=True, eq=False)
class Alignment:
    """A byte-level mapping from the student's tokens of a sample to a teacher's tokens of the same text.

    A "row" is an index into `teacher_ids`, and also into the teacher's hidden states for those ids. Only the tokens
    that the student sampled are aligned, so an episode's observations have no rows.

    Attributes:
        teacher_ids: [teacher tokens], the sample as the teacher tokenizes it.
        is_read: [student tokens], whether the teacher was given all of the token's bytes. A token for which this is
            false has no loss, and its entries in the arrays below mean nothing.
        rows: [student tokens], the row in which the token begins.
        offsets: [student tokens], how many bytes of that row come before the token.
        last_rows: [student tokens], the row in which the token ends.
        last_offsets: [student tokens], how many bytes of that last row lie before the token's end, or 0 if the token
            and the row end together.
    """

    teacher_ids: np.ndarray
    is_read: np.ndarray
    rows: np.ndarray
    offsets: np.ndarray
    last_rows: np.ndarray
    last_offsets: np.ndarray

    @classmethod
    def joined(cls, parts: Sequence[Alignment]) -> Alignment:
        """Concatenate the alignments of several turns or samples, shifting each part's rows past the earlier parts."""
        row_counts = [len(part.teacher_ids) for part in parts]
        token_counts = [len(part) for part in parts]
        first_rows = list(accumulate(row_counts[:-1], initial=0))
        shifts = np.repeat(first_rows, token_counts)  # [student tokens]
        return cls(
            teacher_ids=np.concatenate([part.teacher_ids for part in parts]),
            is_read=np.concatenate([part.is_read for part in parts]),
            rows=np.concatenate([part.rows for part in parts]) + shifts,
            offsets=np.concatenate([part.offsets for part in parts]),
            last_rows=np.concatenate([part.last_rows for part in parts]) + shifts,
            last_offsets=np.concatenate([part.last_offsets for part in parts]),
        )

    def __len__(self) -> int:
        """Return the number of student tokens."""
        return len(self.rows)

    def __getitem__(self, tokens: slice) -> Alignment:
        """Slice the student's tokens. `teacher_ids` stays whole, so the row indices remain valid."""
        return Alignment(
            teacher_ids=self.teacher_ids,
            is_read=self.is_read[tokens],
            rows=self.rows[tokens],
            offsets=self.offsets[tokens],
            last_rows=self.last_rows[tokens],
            last_offsets=self.last_offsets[tokens],
        )

    @property
    def is_exact(self) -> np.ndarray:
        """[student tokens], whether each token begins at the same byte as one of the teacher's tokens."""
        return self.is_read & (self.offsets == 0)
