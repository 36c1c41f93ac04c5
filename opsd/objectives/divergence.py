"""The generalized Jensen-Shannon divergence of some tokens' logits, with its gradient and metrics.

With M = beta * T + (1 - beta) * S, it is beta * KL(T || M) + (1 - beta) * KL(S || M). That tends to zero at both
ends, so beta = 0 is defined as KL(T || S) and beta = 1 as KL(S || T).

A CPU runs this as it is written. It therefore works in place, and avoids `argmax`, `expm1` and `log1p`, each of which
takes as long there as ten additions.
"""

from typing import NamedTuple

import torch
from torch import Tensor

METRICS = ("kl/forward", "kl/reverse", "entropy/student", "entropy/teacher", "agreement/top1")

# A probability that has rounded to zero is raised to this, so that its ratios and their logarithms are finite.
_LEAST_PROBABILITY = 1e-30
_TIE = 1e-5  # log-probabilities this close may differ by their rounding alone


class Divergence(NamedTuple):
    loss: Tensor  # [tokens]
    gradient: Tensor  # [tokens, vocabulary], of the loss in the student's logits
    metrics: dict[str, Tensor]  # [tokens] for each of `METRICS`


def divergence(student_logits: Tensor, teacher_logits: Tensor, beta: float) -> Divergence:
    log_student = student_logits.log_softmax(-1)
    log_teacher = teacher_logits.log_softmax(-1)
    agreement = _share_likeliest_id(log_student, log_teacher)
    log_ratio = log_teacher - log_student
    student = log_student.exp()
    student_entropy = -log_student.mul_(student).sum(-1)
    del log_student
    teacher = log_teacher.exp()
    teacher_entropy = -log_teacher.mul_(teacher).sum(-1)
    del log_teacher

    # S - T sums to zero. Adding it cancels the rounding of the two normalisers, which would swamp a small KL.
    gap = student - teacher
    forward_kl = torch.addcmul(gap, teacher, log_ratio).sum(-1)
    reverse_kl = -torch.addcmul(gap, student, log_ratio).sum(-1)

    if beta == 0:
        loss = forward_kl
        gradient = gap
    elif beta == 1:
        loss = reverse_kl
        gradient = _through_softmax(student, log_ratio.neg_().mul_(student))
    else:
        del gap, log_ratio
        loss, gradient = _from_mixture(student, teacher, beta)
    metrics = {
        "kl/forward": forward_kl,
        "kl/reverse": reverse_kl,
        "entropy/student": student_entropy,
        "entropy/teacher": teacher_entropy,
        "agreement/top1": agreement.to(loss.dtype),
    }
    return Divergence(loss, gradient, metrics)


def _share_likeliest_id(log_student: Tensor, log_teacher: Tensor) -> Tensor:
    """Return whether one id is the likeliest under both models. Only then is the largest sum the sum of the largest."""
    return (log_student + log_teacher).amax(-1) >= log_student.amax(-1) + log_teacher.amax(-1) - _TIE


def _from_mixture(student: Tensor, teacher: Tensor, beta: float) -> tuple[Tensor, Tensor]:
    """Return the loss and its gradient for a `beta` between 0 and 1. It overwrites both probabilities."""
    student.clamp_(min=_LEAST_PROBABILITY)
    teacher.clamp_(min=_LEAST_PROBABILITY)
    mixture = student.lerp(teacher, beta)
    student_ratio = _ratio(student, mixture)
    teacher_ratio = _ratio(teacher, mixture)
    student_terms = student_ratio.log().mul_(student)
    teacher_kl = teacher.mul_(teacher_ratio.log()).sum(-1)
    student_kl = student_terms.sum(-1)
    # The ratios average to 1, but for their rounding. Near 1 that passes straight into their logarithms, where it
    # would swamp a small divergence, so it is taken out again.
    rounding = student_ratio.sub_(1).lerp_(teacher_ratio.sub_(1), beta).mul_(mixture).sum(-1)
    loss = beta * teacher_kl + (1 - beta) * student_kl - rounding
    return loss, _through_softmax(student, student_terms).mul_(1 - beta)


def _ratio(probabilities: Tensor, mixture: Tensor) -> Tensor:
    """Divide, so that equal models get exactly 1, and so a gradient of exactly zero."""
    ratio = probabilities / mixture
    if torch.compiler.is_compiling():  # Triton's division may be off in the last place
        return torch.where(probabilities == mixture, 1, ratio)
    return ratio


def _through_softmax(probabilities: Tensor, terms: Tensor) -> Tensor:
    """Turn `terms`, each probability times the gradient in it, into the gradient in the logits, in place."""
    return terms.addcmul_(probabilities, -terms.sum(-1, keepdim=True))
