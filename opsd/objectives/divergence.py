"""The generalized Jensen-Shannon divergence of one chunk of logits, with its gradient and metrics.

With M = beta * T + (1 - beta) * S, it is beta * KL(T || M) + (1 - beta) * KL(S || M). That tends to zero at both
ends, so beta = 0 is defined as KL(T || S) and beta = 1 as KL(S || T).
"""

from typing import NamedTuple

import torch
from torch import Tensor

METRICS = ("kl/forward", "kl/reverse", "entropy/student", "entropy/teacher", "agreement/top1")


class Divergence(NamedTuple):
    loss: Tensor  # [tokens]
    gradient: Tensor  # [tokens, vocabulary], of the loss in the student's logits
    metrics: dict[str, Tensor]  # [tokens] for each of `METRICS`


def divergence(student_logits: Tensor, teacher_logits: Tensor, beta: float) -> Divergence:
    agreement = student_logits.argmax(-1) == teacher_logits.argmax(-1)
    log_student, log_teacher = student_logits.log_softmax(-1), teacher_logits.log_softmax(-1)
    student, teacher = log_student.exp(), log_teacher.exp()
    student_entropy, teacher_entropy = -_dot(student, log_student), -_dot(teacher, log_teacher)
    log_ratio = log_teacher.sub_(log_student)
    del log_student

    # S - T sums to zero. Adding it cancels the rounding of the two normalisers, which would swamp a small KL.
    gap = student - teacher
    forward_kl = torch.addcmul(gap, teacher, log_ratio).sum(-1)
    reverse_kl = -torch.addcmul(gap, student, log_ratio).sum(-1)

    if beta == 0:
        loss, gradient = forward_kl, gap
    elif beta == 1:
        loss, gradient = reverse_kl, _through_softmax(student, log_ratio.neg_())
    else:
        shortfall = _log_mixture_over_larger(log_ratio, beta)
        slope = log_ratio.relu().add_(shortfall).mul_(beta - 1)  # (1 - beta) * log(S / M)
        teacher_terms = log_ratio.clamp_(max=0).sub_(shortfall).mul_(teacher).mul_(beta)  # beta * T * log(T / M)
        loss = teacher_terms.addcmul_(student, slope).sum(-1)
        gradient = _through_softmax(student, slope)
    metrics = {
        "kl/forward": forward_kl,
        "kl/reverse": reverse_kl,
        "entropy/student": student_entropy,
        "entropy/teacher": teacher_entropy,
        "agreement/top1": agreement.to(loss.dtype),
    }
    return Divergence(loss, gradient, metrics)


def _dot(first: Tensor, second: Tensor) -> Tensor:
    return (first * second).sum(-1)


def _log_mixture_over_larger(log_ratio: Tensor, beta: float) -> Tensor:
    """log(M / max(T, S)) from log(T / S). It cannot overflow, and is exactly zero where T equals S."""
    weight = torch.full_like(log_ratio, beta).masked_fill_(log_ratio > 0, 1 - beta)
    return log_ratio.abs().neg_().expm1_().mul_(weight).log1p_()


def _through_softmax(probabilities: Tensor, slope: Tensor) -> Tensor:
    """The gradient in the logits, from the gradient in the probabilities. Overwrites `slope`."""
    return slope.sub_(_dot(probabilities, slope)[:, None]).mul_(probabilities)
