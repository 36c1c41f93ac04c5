"""The generalized Jensen-Shannon divergence between two models' logits, with its gradient and metrics.

A CPU runs this code as it is written, without compiling it. It therefore works in place, and avoids `argmax`, `expm1`
and `log1p`, each of which takes as long there as ten additions.
"""

from typing import NamedTuple

import torch
from torch import Tensor

DIVERGENCE_METRICS = ("kl/forward", "kl/reverse", "entropy/student", "entropy/teacher", "agreement/top1")

# A probability that has rounded to zero is raised to this, so that its ratios and their logarithms are finite.
_MIN_PROBABILITY = 1e-30
_TIE_TOLERANCE = 1e-5  # logprobs this close may differ by rounding alone


class Divergence(NamedTuple):
    """Each token's divergence, with its gradient and metrics."""

    loss: Tensor  # [tokens]
    gradient: Tensor  # [tokens, vocab], of each token's loss with respect to the student's logits
    metrics: dict[str, Tensor]  # [tokens] for each name in `DIVERGENCE_METRICS`


def divergence(student_logits: Tensor, teacher_logits: Tensor, beta: float) -> Divergence:
    """Compute each token's generalized Jensen-Shannon divergence, its gradient and its metrics, without autograd.

    With `S` and `T` for the softmax of the student's and the teacher's logits, and `M = beta * T + (1 - beta) * S`:

        loss = beta * KL(T || M) + (1 - beta) * KL(S || M)

    That tends to zero at both ends, so `beta = 0` is defined as the forward KL(T || S), and `beta = 1` as the reverse
    KL(S || T).

    Args:
        student_logits: [tokens, vocab].
        teacher_logits: [tokens, vocab].
        beta: The teacher's weight in the mixture, from 0 to 1.
    """
    # Every tensor here is [tokens, vocab] until it is summed, so each is overwritten or deleted after its last use.
    log_student = student_logits.log_softmax(-1)
    log_teacher = teacher_logits.log_softmax(-1)
    agreement = _have_same_top_id(log_student, log_teacher)
    log_ratio = log_teacher - log_student

    student = log_student.exp()
    student_entropy = -log_student.mul_(student).sum(-1)
    del log_student
    teacher = log_teacher.exp()
    teacher_entropy = -log_teacher.mul_(teacher).sum(-1)
    del log_teacher

    # S - T sums to zero. Adding it to each KL's terms cancels the rounding of the two softmax normalizers, which would
    # swamp a small KL.
    difference = student - teacher
    forward_kl = torch.addcmul(difference, teacher, log_ratio).sum(-1)
    reverse_kl = -torch.addcmul(difference, student, log_ratio).sum(-1)

    if beta == 0:
        loss = forward_kl
        gradient = difference
    elif beta == 1:
        loss = reverse_kl
        reverse_kl_terms = log_ratio.neg_().mul_(student)  # S * log(S / T)
        gradient = _softmax_backward(student, reverse_kl_terms)
    else:
        del difference, log_ratio
        loss, gradient = _mixture_divergence(student, teacher, beta)

    metrics = {
        "kl/forward": forward_kl,
        "kl/reverse": reverse_kl,
        "entropy/student": student_entropy,
        "entropy/teacher": teacher_entropy,
        "agreement/top1": agreement.to(loss.dtype),
    }
    return Divergence(loss, gradient, metrics)


def _have_same_top_id(log_student: Tensor, log_teacher: Tensor) -> Tensor:
    """Return whether both models have the same likeliest id at each token, from their [tokens, vocab] logprobs.

    That is so exactly when the maximum of their sum equals the sum of their maxima, which is faster than `argmax`.
    """
    max_of_sum = (log_student + log_teacher).amax(-1)
    sum_of_maxima = log_student.amax(-1) + log_teacher.amax(-1)
    return max_of_sum >= sum_of_maxima - _TIE_TOLERANCE


def _mixture_divergence(student: Tensor, teacher: Tensor, beta: float) -> tuple[Tensor, Tensor]:
    """Compute `beta * KL(T || M) + (1 - beta) * KL(S || M)` and its gradient, for `M = beta * T + (1 - beta) * S`.

    Args:
        student: [tokens, vocab], the probabilities `S`. They are overwritten.
        teacher: [tokens, vocab], the probabilities `T`. They are overwritten.
        beta: Strictly between 0 and 1.

    Returns:
        The loss as [tokens], and its gradient with respect to the student's logits as [tokens, vocab].
    """
    student.clamp_(min=_MIN_PROBABILITY)
    teacher.clamp_(min=_MIN_PROBABILITY)
    mixture = student.lerp(teacher, beta)
    student_ratio = _exact_ratio(student, mixture)
    teacher_ratio = _exact_ratio(teacher, mixture)

    student_terms = student_ratio.log().mul_(student)  # S * log(S / M)
    teacher_kl = teacher.mul_(teacher_ratio.log()).sum(-1)
    student_kl = student_terms.sum(-1)

    # In exact arithmetic, (1 - beta) * (S / M - 1) + beta * (T / M - 1) is zero, so its value here is the ratios'
    # rounding error. Near 1 that error passes straight into their logarithms and would swamp a small divergence.
    ratio_error = student_ratio.sub_(1).lerp_(teacher_ratio.sub_(1), beta)
    rounding_error = ratio_error.mul_(mixture).sum(-1)

    loss = beta * teacher_kl + (1 - beta) * student_kl - rounding_error
    gradient = _softmax_backward(student, student_terms).mul_(1 - beta)
    return loss, gradient


def _exact_ratio(probabilities: Tensor, mixture: Tensor) -> Tensor:
    """Divide so that equal values give exactly 1, which gives two equal models a gradient of exactly zero."""
    ratio = probabilities / mixture
    if torch.compiler.is_compiling():  # Triton's division may be off in the last place
        return torch.where(probabilities == mixture, 1, ratio)
    return ratio


def _softmax_backward(probabilities: Tensor, terms: Tensor) -> Tensor:
    """Backpropagate through a softmax in place, giving `terms - probabilities * terms.sum(-1)`.

    Args:
        probabilities: [tokens, vocab], the softmax's output.
        terms: [tokens, vocab], each probability times the loss's gradient with respect to it. It is overwritten with
            the gradient with respect to the logits, and returned.
    """
    return terms.addcmul_(probabilities, -terms.sum(-1, keepdim=True))
