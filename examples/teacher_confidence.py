"""Teacher confidence (GUI-SD, arXiv 2605.00642). Settings: teacher_confidence.yaml.

A token's loss is (1 - H(T) / log V) * KL(S || T), so the student follows the teacher where the teacher is sure.
"""

import math
from collections.abc import Sequence

import torch

import opsd


def loss(batch: opsd.TokenBatch) -> torch.Tensor:
    student, teacher = batch.student_logits.log_softmax(-1), batch.teacher_logits.log_softmax(-1)
    confidence = 1 + (teacher.exp() * teacher).sum(-1) / math.log(teacher.shape[-1])
    batch.log("confidence", confidence)
    return confidence * (student.exp() * (student - teacher)).sum(-1)


def digit_places(samples: Sequence[opsd.Sample]) -> list[list[int]]:
    """A digit counts for its place from the number's end, so the 4 of 425 counts for 3. Other tokens count for 1."""
    weights = []
    for sample in samples:
        place, backwards = 0, []
        for token in reversed(sample.ids):
            text = sample.tokenizer.decode([token])
            digits = text.lstrip()
            place = place + len(digits) if digits.isascii() and digits.isdigit() else 0
            backwards.append(max(place, 1))
            place *= text == digits  # a space before it ends the number
        weights.append(backwards[::-1])
    return weights
