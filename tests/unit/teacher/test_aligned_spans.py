"""Spans of a sample that can be worked out on paper."""

import math

import numpy as np
import pytest
import torch

from opsd.teacher.aligned_spans import ScoredSpans
from opsd.types import Alignment

# The student has a|bc|d|ef|g|h?|i, and the teacher ab|c|d|e|f|gh|i. It has no token for the byte ?.
ALIGNMENT = Alignment(
    teacher_ids=np.arange(7),
    is_read=np.array([True, True, True, True, True, False, True]),
    rows=np.array([0, 0, 2, 3, 5, 0, 6]),
    offsets=np.array([0, 1, 0, 0, 0, 0, 0]),
    last_rows=np.array([0, 1, 2, 4, 5, 0, 6]),
    last_offsets=np.array([1, 0, 0, 0, 1, 0, 0]),
)
SPANS = ScoredSpans.of(ALIGNMENT, -torch.tensor([5.0, 3, 2, 1, 6, 9, 4]), ())


@pytest.mark.parametrize(
    ("first_span", "shared"), [([-3.0, -1.0], [-6, -2]), ([0.0, 0.0], [-4, -4])], ids=["in proportion", "if sure"]
)
def test_a_spans_logprob_is_shared_as_the_students_is_and_a_partly_read_span_is_unread(first_span, shared):
    scores = SPANS.split_among_tokens(torch.arange(7), torch.tensor([*first_span, 0, -1, -1, -1, -1]))
    assert scores.alignment.is_read.tolist() == [True, True, True, True, False, False, True]
    assert scores.logprobs[scores.alignment.is_read, 0].tolist() == pytest.approx([*shared, -2, -7, -4])


def test_the_divergence_is_zero_where_the_sums_agree_and_finite_where_the_student_is_sure():
    divergences = SPANS.divergences(torch.tensor([-1.0, -7, 0, -7, -1, -1, math.log(0.5)]))
    halves = 0.5 * math.log(0.5 / math.exp(-4)) + 0.5 * math.log(0.5 / (1 - math.exp(-4)))
    assert divergences.tolist() == pytest.approx([0, 0, 2, 0, 0, 0, halves], abs=1e-5)
