"""Completes a served teacher's few log-probabilities to a whole distribution, for the built-in objectives."""

import torch
from torch import Tensor

from opsd.types import TopK

_LEAST_TAIL = 1e-7  # what float32 log-probabilities cannot tell from none


@torch.no_grad()
def completed(scores: TopK, student_logits: Tensor) -> Tensor:
    """[tokens, vocabulary] log-probabilities. The teacher's tail is shared out as the student shares its own.

    A divergence from this is the divergence over the scored ids and one bucket for all others.
    """
    ids, logprobs = scores.ids.to(student_logits.device), scores.logprobs.to(student_logits.device)
    ordered, order = ids.sort(-1)
    is_first = ordered.diff(prepend=ordered[:, :1] - 1) != 0  # an id may be listed for several reasons
    tail = (1 - (logprobs.gather(1, order).double().exp() * is_first).sum(-1, keepdim=True)).clamp(min=_LEAST_TAIL)
    rest = student_logits.scatter(1, ids, -torch.inf).log_softmax(-1).add_(tail.log().float())
    return rest.scatter_(1, ids, logprobs)
