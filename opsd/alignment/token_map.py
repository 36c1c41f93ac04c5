"""The lookup tables that map a teacher's tokens to the student's, for byte-prefix marginalisation."""

from bisect import bisect_left, bisect_right
from functools import cache
from sys import maxunicode

import numpy as np
import torch

from opsd.alignment.spellings import Spellings

UNMATCHED = -1  # the counterpart of bytes that begin with none of the student's tokens


class TokenMap:
    """The counterparts of a teacher's tokens in the student's vocabulary, as tensors on the loss's device.

    The counterpart of some bytes is the longest student token that is a prefix of them. A token's suffixes have
    counterparts too, because one of the student's tokens can begin in the middle of one of the teacher's.

    Attributes:
        student_width: The number of the student's tokens.
        teacher_width: The number of the teacher's tokens.
        counterparts: [teacher width], the student id that is the counterpart of each whole token.
        suffix_counterparts: [bytes of all teacher tokens], the counterpart of each token's suffix from each byte on.
        suffix_starts: [teacher width], the index in `suffix_counterparts` of each token's first entry.
        sort_positions: [teacher width], each token's position in alphabetical order. In that order, the tokens that
            have a given prefix form one range.
    """

    def __init__(self, student: Spellings, teacher: Spellings, device: torch.device) -> None:
        self.student_width = len(student.by_id)
        self.teacher_width = len(teacher.by_id)
        self._spellings = teacher.by_id

        sorted_ids = sorted(range(self.teacher_width), key=teacher.by_id.__getitem__)
        self._sorted_spellings = [teacher.by_id[token_id] for token_id in sorted_ids]
        self.sort_positions = torch.tensor(sorted_ids).argsort().to(device)

        entry_counts = np.array([max(1, len(spelling)) for spelling in teacher.by_id])
        self.suffix_counterparts = torch.from_numpy(_suffix_counterparts(student, teacher)).to(device)
        self.suffix_starts = torch.from_numpy(entry_counts.cumsum() - entry_counts).to(device)
        self.counterparts = self.suffix_counterparts[self.suffix_starts]

    def range_with_prefix(self, teacher_id: int, length: int, longer_only: bool) -> tuple[int, int]:
        """Return the half-open range of `sort_positions` whose tokens begin with the first `length` bytes of a token.

        With `longer_only`, tokens that consist of exactly those bytes are excluded.
        """
        prefix = self._spellings[teacher_id][:length]
        find_start = bisect_right if longer_only else bisect_left
        start = find_start(self._sorted_spellings, prefix)
        stop = bisect_left(self._sorted_spellings, prefix + chr(maxunicode))
        return start, stop


def _suffix_counterparts(student: Spellings, teacher: Spellings) -> np.ndarray:
    """Return, for every suffix of every teacher token in turn, the id of the longest student token that begins it.

    The entry is `UNMATCHED` if there is no such token. A teacher token with an empty spelling still has one entry.
    """

    @cache
    def longest_student_prefix(spelling: str) -> int:
        for length in range(len(spelling), 0, -1):
            if spelling[:length] in student.ids:
                return student.ids[spelling[:length]]
        return UNMATCHED

    counterparts = []
    for spelling in teacher.by_id:
        for offset in range(max(1, len(spelling))):
            counterparts.append(longest_student_prefix(spelling[offset:]))
    return np.array(counterparts, np.int64)
