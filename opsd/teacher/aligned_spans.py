"""The comparison of the student with a served teacher that has another vocabulary, over aligned spans.

A server reports only the logprob of each of the teacher's own tokens. An aligned span is a stretch of a sample between
two consecutive bytes at which both tokenizations have a boundary. It is therefore the shortest text to which both
models give a probability.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from opsd.types import Alignment, TopK

_MIN_SURPRISAL = 1e-7  # float32 cannot distinguish a smaller negative logprob from zero


@dataclass(frozen=True, eq=False)
class ScoredSpans:
    """A teacher's logprob of each aligned span of some whole samples. The tensors are on the CPU.

    Attributes:
        alignment: The samples' alignment, in which `is_read` is the same for all tokens of a span.
        span_of_token: [student tokens], the index of each token's span.
        logprobs: [spans], in float64. The value of a span that the teacher did not score means nothing.
        stop_class: The student's ids that correspond to the teacher's stop token.
    """

    alignment: Alignment
    span_of_token: Tensor
    logprobs: Tensor
    stop_class: tuple[int, ...]

    @classmethod
    def of(cls, alignment: Alignment, row_logprobs: Tensor, stop_class: tuple[int, ...]) -> Self:
        """Find the aligned spans, and sum the teacher's logprobs within each.

        Args:
            alignment: Where the student's tokens lie among the teacher's tokens, which it calls rows.
            row_logprobs: [teacher tokens], the teacher's logprob of each of its tokens.
            stop_class: The student's ids that correspond to the teacher's stop token.
        """
        # Each of these has one entry for each of the student's tokens.
        begins_row = alignment.is_exact
        ends_row = alignment.is_read & (alignment.last_offsets == 0)
        begins_span = np.append(True, begins_row[1:] | ends_row[:-1])
        span_of_token = begins_span.cumsum() - 1

        # Each of these has one entry for each span.
        first_tokens = np.flatnonzero(begins_span)
        last_tokens = np.append(first_tokens[1:], len(alignment)) - 1
        # If the teacher skipped any token of a span, the two models' sums over it would be of different texts.
        has_all_tokens = np.logical_and.reduceat(alignment.is_read, first_tokens)
        is_scored = has_all_tokens & begins_row[first_tokens] & ends_row[last_tokens]
        first_rows = alignment.rows[first_tokens]
        last_rows = alignment.last_rows[last_tokens]

        prefix_sums = np.append(0, row_logprobs.double().cumsum(0).numpy())  # [teacher tokens + 1]
        span_logprobs = prefix_sums[last_rows + 1] - prefix_sums[first_rows]
        return cls(
            alignment=replace(alignment, is_read=is_scored[span_of_token]),
            span_of_token=torch.from_numpy(span_of_token),
            logprobs=torch.from_numpy(span_logprobs * is_scored),
            stop_class=stop_class,
        )

    def split_among_tokens(self, ids: Tensor, student_logprobs: Tensor) -> TopK:
        """Divide each span's teacher logprob among the student's tokens, in proportion to the student's logprobs.

        With `s` for the student's logprobs, token `i` gets `span logprob * s_i / sum(s_j for j in the span)`. A token
        that the student is sure of thus gets almost none of the blame, and a span of one token gets the teacher's
        value. For a stop token, that is the value of its whole stop class.

        Args:
            ids: [student tokens], the sampled ids.
            student_logprobs: [student tokens], the student's logprobs of them.
        """
        surprisals = student_logprobs.double().neg().clamp(min=_MIN_SURPRISAL)
        span_surprisals = self._sum_by_span(surprisals)
        fractions = surprisals / span_surprisals[self.span_of_token]
        logprobs = self.logprobs[self.span_of_token] * fractions
        return TopK(
            ids=ids[:, None],
            logprobs=logprobs.float()[:, None],
            support=ids.new_empty(len(ids), 0),
            stop_class=self.stop_class,
            alignment=self.alignment,
        )

    def divergences(self, student_logprobs: Tensor) -> Tensor:
        """Return each span's binary reverse KL, divided evenly among its tokens, as [student tokens].

        With `s` and `t` for the probabilities that the student and the teacher give a span's text, its divergence is

            s * log(s / t) + (1 - s) * log((1 - s) / (1 - t))

        The plain log-ratio would not do for greedy replies, because a student can lower it just by becoming less sure.
        A span that the teacher did not score gets zero.

        Args:
            student_logprobs: [student tokens]. A stop token's entry must be the logprob of its whole stop class.
        """
        log_student = self._sum_by_span(student_logprobs.double()).clamp(max=-_MIN_SURPRISAL)  # [spans]
        log_teacher = self.logprobs.clamp(max=-_MIN_SURPRISAL)
        student_rest = -log_student.expm1()  # 1 - s
        teacher_rest = -log_teacher.expm1()
        text_term = log_student.exp() * (log_student - log_teacher)
        rest_term = student_rest * (student_rest / teacher_rest).log()

        tokens_per_span = self.span_of_token.bincount()
        divergence_per_token = (text_term + rest_term) / tokens_per_span  # [spans]
        is_scored = torch.from_numpy(self.alignment.is_read)
        return divergence_per_token[self.span_of_token].where(is_scored, 0)

    def _sum_by_span(self, token_values: Tensor) -> Tensor:
        """Sum [student tokens] values within each span, giving [spans]."""
        return torch.zeros_like(self.logprobs).index_add_(0, self.span_of_token, token_values)
