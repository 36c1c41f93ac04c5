"""What passes without gradient read from hidden states. Like the loss, they make logits for one block at a time."""

from collections.abc import Iterator

import torch
from torch import Tensor

from opsd.config import LossSettings
from opsd.models import Head
from opsd.objectives.divergence import divergence
from opsd.objectives.logits import LogitsMaker, complete_distribution
from opsd.objectives.sizes import piece_tokens, slices
from opsd.objectives.targets import TeacherOutput
from opsd.objectives.variants import Variant, variant_divergence
from opsd.plugins import STUDENT, logprobs_at
from opsd.types import TopK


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


@torch.no_grad()
def token_divergences(hidden: Tensor, head: Head, teacher: TeacherOutput, width: int, settings: LossSettings) -> Tensor:
    """Return each token's divergence from the teacher as `settings` define it, in float64 on the CPU."""
    values = hidden.new_empty(len(hidden), dtype=torch.float64)
    student_pieces = _pieces(hidden, head, width, settings.chunk_size)
    if isinstance(teacher, TopK):
        served = TopK(*(tensor.to(hidden.device) for tensor in (teacher.ids, teacher.logprobs, teacher.support)))
        for tokens, logits in student_pieces:
            support = served.support[tokens] if served.support.numel() else None
            values[tokens] = _divergence_under(settings, logits, complete_distribution(served[tokens], logits), support)
    else:
        teacher_pieces = _pieces(*teacher, width, settings.chunk_size)
        for (tokens, logits), (_, teacher_logits) in zip(student_pieces, teacher_pieces, strict=True):
            values[tokens] = _divergence_under(settings, logits, teacher_logits)
    return values.cpu()


def _divergence_under(
    settings: LossSettings, student_logits: Tensor, teacher_logits: Tensor, support: Tensor | None = None
) -> Tensor:
    student_logits = student_logits / settings.temperature
    teacher_logits = teacher_logits / settings.temperature
    if settings.clip or settings.top_k:
        return variant_divergence(student_logits, teacher_logits, Variant.of(settings), support)
    # The sampled-token loss estimates the reverse KL. Its own value is a surrogate, and holds for sampled tokens only.
    beta = 1 if settings.sampled_token else settings.beta
    return divergence(student_logits, teacher_logits, beta).loss


def _pieces(hidden: Tensor, head: Head, width: int, chunk_size: int) -> Iterator[tuple[slice, Tensor]]:
    """Yield each piece's place among the tokens, and its logits."""
    maker = LogitsMaker(width, min(chunk_size, len(hidden)), hidden.device)
    for block in slices(0, len(hidden), maker.block):
        logits = maker.logits(STUDENT, hidden[block], head)
        size = piece_tokens(width, hidden.device)
        yield from zip(slices(block.start, block.stop, size), logits.split(size), strict=True)
