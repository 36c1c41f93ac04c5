"""The stop class: several stop ids that the loss counts as one token.

With it, a student is never punished for ending its reply with another stop token than its teacher would use.
"""

from collections.abc import Sequence

import torch
from torch import Tensor


def share_stop_class(teacher_logits: Tensor, student_logits: Tensor, stop_class: Sequence[int]) -> None:
    """Redistribute the teacher's total probability of the stop ids among them in the student's proportions.

    Any divergence from the result, and its gradient, then equals that over a vocabulary in which those ids are one.

    Args:
        teacher_logits: [tokens, vocab]. It is changed in place.
        student_logits: [tokens, vocab].
        stop_class: The stop ids.
    """
    stop_ids = stop_ids_for(teacher_logits, stop_class)
    class_logit = teacher_logits[:, stop_ids].logsumexp(-1, keepdim=True)  # [tokens, 1]
    student_log_shares = student_logits[:, stop_ids].log_softmax(-1)  # [tokens, stop ids]
    teacher_logits[:, stop_ids] = class_logit + student_log_shares


def log_share_of_class(logits: Tensor, ids: Tensor, stop_class: Sequence[int]) -> Tensor:
    """Return `log(p(id) / p(any stop id))` for each token whose id is in the stop class, and 0 for the others.

    `logits` is [tokens, vocab]. `ids` and the result are [tokens].
    """
    stop_ids = stop_ids_for(logits, stop_class)
    log_shares = logits[:, stop_ids].log_softmax(-1)  # [tokens, stop ids]
    is_sampled_id = ids[:, None] == stop_ids
    return log_shares.where(is_sampled_id, 0).sum(-1)


def stop_ids_for(logits: Tensor, stop_class: Sequence[int]) -> Tensor:
    """Return the stop ids as an index tensor for these [tokens, vocab] logits, on their device.

    Ids beyond the logits are dropped. That happens when a third model's narrower LM head limits the loss's width.
    """
    stop_ids = [token_id for token_id in stop_class if token_id < logits.shape[1]]
    return torch.tensor(stop_ids, dtype=torch.long).to(logits.device, non_blocking=True)
