"""The clipped, top-k and sampled-token divergences of one chunk of logits. Autograd takes their gradients."""

import math

import torch
from torch import Tensor

from opsd.config import LossSettings


def variant_divergence(
    student_logits: Tensor, teacher_logits: Tensor, ids: Tensor, settings: LossSettings
) -> tuple[Tensor, Tensor]:
    """Each token's loss, and its gradient in the student's logits. `ids` are the sampled tokens."""
    with torch.enable_grad():
        logits = student_logits.detach().requires_grad_()
        student, teacher = logits.log_softmax(-1), teacher_logits.log_softmax(-1)
        if settings.sampled_token:
            ours, theirs = student.gather(1, ids[:, None])[:, 0], teacher.gather(1, ids[:, None])[:, 0]
            loss = (ours - theirs).detach() * ours
        else:
            if settings.top_k is not None and settings.top_k < student.shape[1]:
                top = student.topk(settings.top_k).indices
                student, teacher = _with_tail(student, top), _with_tail(teacher, top)
            terms = _terms(student, teacher, settings.beta)
            loss = (terms if settings.clip is None else terms.clamp(max=settings.clip)).sum(-1)
        (gradient,) = torch.autograd.grad(loss.sum(), logits)
    return loss.detach(), gradient


def _with_tail(log_probabilities: Tensor, top: Tensor) -> Tensor:
    """The rest is summed, and not taken from one: that would round a small tail to zero."""
    tail = log_probabilities.scatter(1, top, -torch.inf).logsumexp(-1, keepdim=True)
    return torch.cat([log_probabilities.gather(1, top), tail], dim=1)


def _terms(student: Tensor, teacher: Tensor, beta: float) -> Tensor:
    """The signed term of each vocabulary entry, from log-probabilities."""
    if beta == 0:
        return teacher.exp() * (teacher - student)
    if beta == 1:
        return student.exp() * (student - teacher)
    mixture = torch.logaddexp(teacher + math.log(beta), student + math.log(1 - beta))
    return beta * teacher.exp() * (teacher - mixture) + (1 - beta) * student.exp() * (student - mixture)
