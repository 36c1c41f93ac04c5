"""Makes the loss's float32 logits from hidden states, a block of tokens at a time."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from opsd.models import ALIGNMENT, Head, times_transposed, times_transposed_into
from opsd.objectives.sizes import block_tokens
from opsd.objectives.stop_class import log_share_of_class, share_stop_class
from opsd.types import REPORTED_TOP_K, TopK

_LEAST_TAIL = 1e-7  # what float32 log-probabilities cannot tell from none


class LogitsMaker:
    """Applies any model's head, cut to the loss's width, to blocks of at most `block` tokens."""

    def __init__(self, width: int, chunk_size: int, device: torch.device) -> None:
        self.width = width
        self.device = device
        # A GPU's fastest matrix kernels need the rows of logits to be aligned.
        self.padded_width = width + _padding(width, device)
        self.block = block_tokens(chunk_size, self.padded_width, device)
        self._weights: dict[Head, Tensor] = {}
        self._buffers: dict[str, Tensor] = {}

    def weight(self, head: Head) -> Tensor:
        """Return the head's matrix as products take it, with `padded_width` rows."""
        if head not in self._weights:
            # A head's own further rows serve as padding, which saves a copy of it.
            weight = as_operand(head.weight[: self.padded_width])
            if len(weight) < self.padded_width:
                weight = pad(weight, (0, 0, 0, self.padded_width - len(weight)))
            self._weights[head] = weight
        return self._weights[head]

    def logits(self, role: str, hidden: Tensor, head: Head) -> Tensor:
        """Return [tokens, width]. They last until the next call for the same role."""
        if hidden.is_cpu:
            products = self.buffer(role)[: len(hidden)]
            times_transposed_into(products, as_operand(hidden), self.weight(head))
        else:
            products = product(hidden, self.weight(head))
        return head.cut(self.width).finish(products[:, : self.width])

    def empty(self, role: str, tokens: int) -> Tensor:
        """Return memory that is laid out as `logits` would be, and lasts as long."""
        if self.device.type == "cpu":
            return self.buffer(role)[:tokens]
        return torch.empty(tokens, self.padded_width, dtype=torch.float32, device=self.device)[:, : self.width]

    def buffer(self, role: str) -> Tensor:
        """Return the memory of a role's logits on a CPU, where new memory for each block would cost page faults."""
        if role not in self._buffers:
            self._buffers[role] = torch.empty(self.block, self.padded_width, dtype=torch.float32)
        return self._buffers[role]


@torch.no_grad()
def complete_distribution(served: TopK, student_logits: Tensor) -> Tensor:
    """Complete a served teacher's few log-probabilities to [tokens, vocabulary].

    The teacher's tail is shared out as the student shares its own. A divergence from the result is therefore the
    divergence over the scored ids and one bucket for all others.
    """
    if served.alignment is not None:
        return _complete_spans(served, served.alignment.is_read, student_logits)
    completed = _with_students_tail(served.ids, served.logprobs, student_logits)
    if served.stop_class:
        share_stop_class(completed, student_logits, served.stop_class)
    return completed


def likeliest_scored(served: TopK, completed: Tensor) -> Tensor:
    """Return a served teacher's `REPORTED_TOP_K` ids in order, from the distribution that was completed for it.

    They are sought among the scored ids, since the completion may give the whole tail to one other id.
    """
    candidates = served.ids[:, 1 : 1 + len(served.stop_class) + REPORTED_TOP_K]
    return candidates.gather(1, completed.gather(1, candidates).topk(REPORTED_TOP_K).indices)


def _complete_spans(served: TopK, is_read: np.ndarray, student_logits: Tensor) -> Tensor:
    """Give a sampled stop id the student's share of its class, and an unread token the student's own logits."""
    logprobs = served.logprobs
    if served.stop_class:
        logprobs = logprobs + log_share_of_class(student_logits, served.ids[:, 0], served.stop_class)[:, None]
    completed = _with_students_tail(served.ids, logprobs, student_logits)
    unread = torch.from_numpy(np.flatnonzero(~is_read)).to(completed.device, non_blocking=True)
    completed[unread] = student_logits[unread]
    return completed


def _with_students_tail(ids: Tensor, logprobs: Tensor, student_logits: Tensor) -> Tensor:
    sorted_ids, order = ids.sort(-1)
    is_first = sorted_ids.diff(prepend=sorted_ids[:, :1] - 1) != 0  # an id may be listed for several reasons
    scored_mass = (logprobs.gather(1, order).double().exp() * is_first).sum(-1, keepdim=True)
    tail_mass = (1 - scored_mass).clamp(min=_LEAST_TAIL)
    tail_logprobs = student_logits.scatter(1, ids, -torch.inf).log_softmax(-1).add_(tail_mass.log().float())
    return tail_logprobs.scatter_(1, ids, logprobs)


def as_operand(tensor: Tensor) -> Tensor:
    """Convert a tensor for `product`. Only CUDA can multiply bfloat16 matrices into a float32 result."""
    return tensor if tensor.is_cuda else tensor.float()


def product(first: Tensor, second: Tensor) -> Tensor:
    """Return `first @ second.T` in float32.

    A logit near 20 in bfloat16 is off by up to 0.06, which is more than a small divergence.
    """
    if first.dtype == torch.float32:
        return times_transposed(first, second)
    return torch.mm(first, second.T, out_dtype=torch.float32)


def _padding(width: int, device: torch.device) -> int:
    return -width % ALIGNMENT if device.type == "cuda" else 0
