"""The clipped and top-k variants of the divergence. Unlike the plain divergence, they rely on autograd."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from opsd.config import LossSettings


class Variant(NamedTuple):
    """The `loss` settings of the same names, as plain values that `torch.compile` can trace."""

    beta: float
    clip: float | None
    top_k: int | None
    top_k_by: str
    top_k_tail: bool

    @classmethod
    def of(cls, settings: LossSettings) -> "Variant":
        """Copy the settings that define the variant."""
        return cls(settings.beta, settings.clip, settings.top_k, settings.top_k_by, settings.top_k_tail)


def variant_divergence(
    student_logits: Tensor, teacher_logits: Tensor, variant: Variant, support: Tensor | None = None
) -> Tensor:
    """Return each token's generalized Jensen-Shannon divergence, restricted to the top k ids or clipped, as [tokens].

    With `top_k`, both distributions are first reduced to the k likeliest ids of the model that `top_k_by` names. The
    other ids are merged into one bucket if `top_k_tail` is set, and are otherwise dropped before renormalizing. With
    `clip`, each id's term is capped before the sum:

        loss = sum(min(term(id), clip) for id in ids)

    Args:
        student_logits: [tokens, vocab].
        teacher_logits: [tokens, vocab].
        variant: The settings.
        support: [tokens, candidates], for a teacher that scored only some ids. It has either exactly the k ids to use,
            or more, of which the teacher's k likeliest are used.
    """
    log_student = student_logits.log_softmax(-1)
    log_teacher = teacher_logits.log_softmax(-1)

    if variant.top_k is not None and variant.top_k < log_student.shape[1]:
        if support is None:
            top_ids = (log_student if variant.top_k_by == "student" else log_teacher).topk(variant.top_k).indices
        elif support.shape[1] > variant.top_k:
            best_columns = log_teacher.gather(1, support).topk(variant.top_k).indices
            top_ids = support.gather(1, best_columns)
        else:
            top_ids = support
        restrict = _top_ids_and_tail if variant.top_k_tail else _top_ids_renormalized
        log_student = restrict(log_student, top_ids)
        log_teacher = restrict(log_teacher, top_ids)

    terms = _divergence_terms(log_student, log_teacher, variant.beta)
    if variant.clip is not None:
        terms = terms.clamp(max=variant.clip)
    return terms.sum(-1)


def _top_ids_and_tail(logprobs: Tensor, top_ids: Tensor) -> Tensor:
    """Reduce [tokens, vocab] logprobs to [tokens, k + 1]: those of `top_ids`, and that of all other ids together."""
    # The tail is summed directly, because 1 minus the top ids' probability would round a small tail to zero.
    tail = logprobs.scatter(1, top_ids, -torch.inf).logsumexp(-1, keepdim=True)
    return torch.cat([logprobs.gather(1, top_ids), tail], dim=1)


def _top_ids_renormalized(logprobs: Tensor, top_ids: Tensor) -> Tensor:
    """Reduce [tokens, vocab] logprobs to [tokens, k]: those of `top_ids`, renormalized over just those ids."""
    return logprobs.gather(1, top_ids).log_softmax(-1)


def _divergence_terms(log_student: Tensor, log_teacher: Tensor, beta: float) -> Tensor:
    """Return each id's term of the generalized Jensen-Shannon divergence, from [tokens, ids] logprobs.

    With `S` and `T` for an id's two probabilities and `M = beta * T + (1 - beta) * S`, the term can be negative:

        beta = 0:   T * log(T / S)
        beta = 1:   S * log(S / T)
        otherwise:  beta * T * log(T / M) + (1 - beta) * S * log(S / M)
    """
    if beta == 0:
        return log_teacher.exp() * (log_teacher - log_student)
    if beta == 1:
        return log_student.exp() * (log_student - log_teacher)
    log_mixture = torch.logaddexp(log_teacher + math.log(beta), log_student + math.log(1 - beta))
    teacher_terms = beta * log_teacher.exp() * (log_teacher - log_mixture)
    student_terms = (1 - beta) * log_student.exp() * (log_student - log_mixture)
    return teacher_terms + student_terms
