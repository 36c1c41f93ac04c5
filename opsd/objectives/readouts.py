"""What passes without gradient read from hidden states. Like the loss, they make logits for one block at a time."""

from collections.abc import Iterator

import torch
from torch import Tensor

from opsd.config import LossSettings
from opsd.models import Head
from opsd.objectives.divergence import divergence
from opsd.objectives.logits import LogitsMaker
from opsd.objectives.sizes import piece_tokens, slices
from opsd.plugins import STUDENT, logprobs_at


@torch.no_grad()
def token_logprobs(hidden: Tensor, head: Head, ids: Tensor, temperatures: Tensor, width: int, size: int) -> Tensor:
    """Return the log-probabilities of `ids`, on the CPU. At most `size` tokens' logits exist at once."""
    ids = ids.to(hidden.device, non_blocking=True)
    temperatures = temperatures.to(hidden.device, non_blocking=True)
    logprobs = hidden.new_empty(len(hidden), dtype=torch.float32)
    for tokens, logits in _pieces(hidden, head, width, size):
        logprobs[tokens] = logprobs_at(logits.div_(temperatures[tokens, None]), ids[tokens])
    return logprobs.cpu()


@torch.no_grad()
def likeliest_ids(hidden: Tensor, head: Head, count: int, width: int, size: int) -> Tensor:
    """Return the likeliest ids at each token, as [tokens, count] on the CPU."""
    count = min(count, width)
    ids = hidden.new_empty(len(hidden), count, dtype=torch.long)
    for tokens, logits in _pieces(hidden, head, width, size):
        ids[tokens] = logits.topk(count).indices
    return ids.cpu()


@torch.no_grad()
def divergences(
    student: tuple[Tensor, Head], teacher: tuple[Tensor, Head], width: int, settings: LossSettings
) -> list[tuple[float, float]]:
    """Return each token's forward and reverse KL, from both models' hidden states and heads."""
    student_pieces = _pieces(*student, width, settings.chunk_size)
    teacher_pieces = _pieces(*teacher, width, settings.chunk_size)
    found: list[tuple[float, float]] = []
    for (_, student_logits), (_, teacher_logits) in zip(student_pieces, teacher_pieces, strict=True):
        temperature = settings.temperature
        metrics = divergence(student_logits / temperature, teacher_logits / temperature, beta=0).metrics
        found += zip(metrics["kl/forward"].tolist(), metrics["kl/reverse"].tolist(), strict=True)
    return found


def _pieces(hidden: Tensor, head: Head, width: int, chunk_size: int) -> Iterator[tuple[slice, Tensor]]:
    """Yield each piece's place among the tokens, and its logits."""
    maker = LogitsMaker(width, min(chunk_size, len(hidden)), hidden.device)
    for block in slices(0, len(hidden), maker.block):
        logits = maker.logits(STUDENT, hidden[block], head)
        size = piece_tokens(width, hidden.device)
        yield from zip(slices(block.start, block.stop, size), logits.split(size), strict=True)
