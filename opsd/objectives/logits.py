"""The loss's float32 logits: computed from hidden states, or filled in from a served teacher's few logprobs."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from opsd.models import HEAD_ALIGNMENT, Head, times_transposed, times_transposed_into
from opsd.objectives.sizes import block_tokens
from opsd.objectives.stop_class import log_share_of_class, share_stop_class
from opsd.types import REPORTED_TOP_K, TopK

_MIN_TAIL_PROBABILITY = 1e-7  # float32 logprobs cannot distinguish a smaller remainder from zero


class LogitsMaker:
    """A helper that applies any model's LM head to one block of tokens at a time, giving float32 logits.

    Attributes:
        width: How many of a head's logits it computes.
        device: The device of the hidden states and the heads.
        padded_width: `width`, rounded up on a GPU, whose fastest matrix kernels need aligned rows.
        block_size: The most tokens that one call may have.
    """

    def __init__(self, width: int, chunk_size: int, device: torch.device) -> None:
        self.width = width
        self.device = device
        self.padded_width = width + _padding(width, device)
        self.block_size = block_tokens(chunk_size, self.padded_width, device)
        self._weights: dict[Head, Tensor] = {}
        self._buffers: dict[str, Tensor] = {}  # by role

    def padded_weight(self, head: Head) -> Tensor:
        """Return a head's weight as [padded width, hidden], in the dtype that `linear_float32` needs. It is cached."""
        if head not in self._weights:
            # Any rows that the head has beyond `width` serve as the padding, which saves copying it.
            weight = as_operand(head.weight[: self.padded_width])
            missing_rows = self.padded_width - len(weight)
            if missing_rows > 0:
                weight = pad(weight, (0, 0, 0, missing_rows))
            self._weights[head] = weight
        return self._weights[head]

    def logits(self, role: str, hidden: Tensor, head: Head) -> Tensor:
        """Apply a head to [tokens, hidden], and return float32 logits as [tokens, width].

        On a CPU each role reuses one buffer, so the result is valid only until the next call with the same `role`.
        """
        if hidden.is_cpu:
            products = self.cpu_buffer(role)[: len(hidden)]
            times_transposed_into(products, as_operand(hidden), self.padded_weight(head))
        else:
            products = linear_float32(hidden, self.padded_weight(head))  # [tokens, padded width]
        # `to_logits_` applies the head's bias, scale and soft cap in place.
        return head.truncate(self.width).to_logits_(products[:, : self.width])

    def empty_logits(self, role: str, tokens: int) -> Tensor:
        """Return an uninitialized [tokens, width] tensor with the same layout and lifetime as a result of `logits`."""
        if self.device.type == "cpu":
            return self.cpu_buffer(role)[:tokens]
        padded = torch.empty(tokens, self.padded_width, dtype=torch.float32, device=self.device)
        return padded[:, : self.width]

    def cpu_buffer(self, role: str) -> Tensor:
        """Return the reusable [block size, padded width] buffer for a role's logits on a CPU.

        Allocating new memory for each block would cost page faults.
        """
        if role not in self._buffers:
            self._buffers[role] = torch.empty(self.block_size, self.padded_width, dtype=torch.float32)
        return self._buffers[role]


@torch.no_grad()
def complete_distribution(served: TopK, student_logits: Tensor) -> Tensor:
    """Extend a served teacher's few logprobs to a whole distribution, as [tokens, vocab] logprobs.

    The probability that the scored ids leave over is divided among the other ids in proportion to the student's own
    probabilities. A divergence from the result therefore equals that over the scored ids plus one bucket for the rest.
    """
    if served.alignment is not None:
        return _complete_aligned_spans(served, served.alignment.is_read, student_logits)
    completed = _fill_tail_from_student(served.ids, served.logprobs, student_logits)
    if served.stop_class:
        share_stop_class(completed, student_logits, served.stop_class)
    return completed


def likeliest_scored(served: TopK, completed: Tensor) -> Tensor:
    """Return a served teacher's likeliest ids in descending order, as [tokens, `REPORTED_TOP_K`].

    They are ranked by `completed`, its distribution as extended to [tokens, vocab]. Only ids that the teacher really
    scored are candidates, since the extension may give all the remaining probability to one other id.
    """
    # After the sampled id, `served.ids` has the stop class and then the teacher's likeliest other ids.
    candidates = served.ids[:, 1 : 1 + len(served.stop_class) + REPORTED_TOP_K]
    best_columns = completed.gather(1, candidates).topk(REPORTED_TOP_K).indices
    return candidates.gather(1, best_columns)


def _complete_aligned_spans(served: TopK, is_read: np.ndarray, student_logits: Tensor) -> Tensor:
    """Build [tokens, vocab] target logits for a served teacher with another vocabulary, from one logprob per token.

    That logprob is the sampled id's. A stop token's covers its whole class, so it is first reduced to the share that
    the student gives that id. Tokens that the teacher did not score, where `is_read` is false, get the student's
    logits, and so have no loss.
    """
    logprobs = served.logprobs  # [tokens, 1]
    if served.stop_class:
        log_shares = log_share_of_class(student_logits, served.ids[:, 0], served.stop_class)
        logprobs = logprobs + log_shares[:, None]
    completed = _fill_tail_from_student(served.ids, logprobs, student_logits)
    unscored_tokens = torch.from_numpy(np.flatnonzero(~is_read)).to(completed.device, non_blocking=True)
    completed[unscored_tokens] = student_logits[unscored_tokens]
    return completed


def _fill_tail_from_student(ids: Tensor, logprobs: Tensor, student_logits: Tensor) -> Tensor:
    """Return logprobs that equal `logprobs` at `ids`, and divide the remaining probability as the student does.

    Args:
        ids: [tokens, n], the ids that the teacher scored. A row may list an id more than once.
        logprobs: [tokens, n], the teacher's logprobs of those ids.
        student_logits: [tokens, vocab], which is also the shape of the result.
    """
    # Sorting makes duplicates adjacent, so that each id's probability is counted once.
    sorted_ids, order = ids.sort(-1)
    is_first_occurrence = sorted_ids.diff(prepend=sorted_ids[:, :1] - 1) != 0
    sorted_probabilities = logprobs.gather(1, order).double().exp()
    scored_mass = (sorted_probabilities * is_first_occurrence).sum(-1, keepdim=True)
    log_tail_mass = (1 - scored_mass).clamp(min=_MIN_TAIL_PROBABILITY).log().float()  # [tokens, 1]

    # The student's distribution over the unscored ids is scaled to that mass.
    completed = student_logits.scatter(1, ids, -torch.inf).log_softmax(-1)
    completed.add_(log_tail_mass)
    return completed.scatter_(1, ids, logprobs)


def as_operand(tensor: Tensor) -> Tensor:
    """Prepare a tensor for `linear_float32`, by casting it to float32 unless it is on a CUDA device.

    Only CUDA can multiply bfloat16 matrices into a float32 result.
    """
    return tensor if tensor.is_cuda else tensor.float()


def linear_float32(inputs: Tensor, weight: Tensor) -> Tensor:
    """Return `inputs @ weight.T` in float32, even if the operands are bfloat16.

    A logit near 20 in bfloat16 is off by up to 0.06, which is more than a small divergence.
    """
    if inputs.dtype == torch.float32:
        return times_transposed(inputs, weight)
    return torch.mm(inputs, weight.T, out_dtype=torch.float32)


def _padding(width: int, device: torch.device) -> int:
    """Return how many columns round `width` up to the multiple that CUDA's matrix kernels prefer, or 0 without CUDA."""
    return -width % HEAD_ALIGNMENT if device.type == "cuda" else 0
