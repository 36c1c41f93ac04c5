"""The conversion of any teacher's output to logits over the student's vocabulary, one block of tokens at a time.

Because of this, no objective needs to know whether its teacher is local or served, or which tokenizer it has.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from opsd.alignment import LocalScores
from opsd.objectives.logits import LogitsMaker, complete_distribution
from opsd.objectives.marginalisation import marginalise
from opsd.objectives.sizes import slices
from opsd.objectives.stop_class import share_stop_class
from opsd.objectives.targets import TeacherOutput
from opsd.plugins import TEACHER, logprobs_at
from opsd.types import TopK


class TeacherBlock(NamedTuple):
    """A teacher's logits for one block of tokens, in the student's vocabulary."""

    logits: Tensor  # [tokens, vocab], valid until the next block of the same role is computed
    metrics: dict[str, Tensor]  # [tokens] for each `alignment/` metric, if the teacher has other token ids


class TeacherLogits:
    """A converter of teachers' outputs to logits with the width and block size of the student's `LogitsMaker`."""

    def __init__(self, maker: LogitsMaker) -> None:
        self._maker = maker
        self._makers_by_width: dict[int, LogitsMaker] = {}  # for the heads of teachers that have other token ids

    @torch.no_grad()
    def compute(self, role: str, output: TeacherOutput, student_logits: Tensor, ids: Tensor) -> TeacherBlock:
        """Return a teacher's logits over the student's vocabulary for one block of tokens.

        Args:
            role: The teacher's role.
            output: Its hidden states for the block, or its logprobs if it is served.
            student_logits: [tokens, vocab], from which whatever the teacher does not provide is filled in.
            ids: [tokens], the sampled ids.
        """
        if isinstance(output, TopK):
            return _served_block(output, student_logits, ids)

        if output.bridge.translation:
            block = self._other_vocabulary_block(role, output, student_logits, ids)
        else:
            block = self._same_vocabulary_block(role, output)
            if output.stop_class:
                share_stop_class(block.logits, student_logits, output.stop_class)

        # A token that the teacher could not encode gets the student's logits, so that it has no loss.
        if output.alignment is not None and not output.alignment.is_read.all():
            unscored_on_host = np.flatnonzero(~output.alignment.is_read)
            unscored = torch.from_numpy(unscored_on_host).to(ids.device, non_blocking=True)
            block.logits[unscored] = student_logits[unscored]
        return block

    def _same_vocabulary_block(self, role: str, scores: LocalScores) -> TeacherBlock:
        """Apply the head of a teacher that has the student's tokens, reordering its logits if their ids differ."""
        hidden = scores.hidden
        renumbering = scores.bridge.renumbering
        if renumbering is None:
            return TeacherBlock(self._maker.logits(role, hidden, scores.head), metrics={})

        logits = self._maker.empty_logits(role, len(hidden))
        teacher_maker = self._maker_for(len(scores.head.weight))
        for block in slices(0, len(hidden), teacher_maker.block_size):
            columns = renumbering.columns[: self._maker.width].expand_as(logits[block])
            torch.gather(teacher_maker.logits(TEACHER, hidden[block], scores.head), 1, columns, out=logits[block])
        return TeacherBlock(logits, metrics={"alignment/exact": logits.new_ones(len(logits))})

    def _other_vocabulary_block(
        self, role: str, scores: LocalScores, student_logits: Tensor, ids: Tensor
    ) -> TeacherBlock:
        """Map the distributions of a teacher with another vocabulary to the student's, and measure what is lost."""
        assert scores.alignment is not None and scores.bridge.translation
        logits = self._maker.empty_logits(role, len(student_logits))
        teacher_maker = self._maker_for(scores.bridge.translation.token_map.teacher_width)
        unaligned = marginalise(scores, student_logits, ids, teacher_maker, out=logits)

        flags = np.stack([scores.alignment.is_exact, scores.alignment.is_read])  # stacked, so that one copy sends both
        is_exact, is_scored = torch.from_numpy(flags).to(logits.device, non_blocking=True)
        metrics = {
            "alignment/exact": is_exact,
            "alignment/unmatched": unaligned.unmatched.where(is_scored, 0),
            "alignment/unreached": unaligned.unreached.where(is_scored, 1),
        }
        return TeacherBlock(logits, metrics)

    def _maker_for(self, width: int) -> LogitsMaker:
        """Return the cached `LogitsMaker` that computes `width` logits in a teacher's own numbering."""
        if width not in self._makers_by_width:
            self._makers_by_width[width] = LogitsMaker(width, self._maker.block_size, self._maker.device)
        return self._makers_by_width[width]


def _served_block(served: TopK, student_logits: Tensor, ids: Tensor) -> TeacherBlock:
    """Extend a served teacher's few logprobs to [tokens, vocab], and add alignment metrics if its token ids differ."""
    logits = complete_distribution(served, student_logits)
    metrics = {}
    if served.alignment is not None:
        metrics["alignment/exact"] = torch.from_numpy(served.alignment.is_exact).to(ids.device, non_blocking=True)
        metrics["alignment/log_ratio"] = logprobs_at(student_logits, ids) - logprobs_at(logits, ids)
    elif served.is_renumbered:
        metrics["alignment/exact"] = logits.new_ones(len(logits))
    return TeacherBlock(logits, metrics)
