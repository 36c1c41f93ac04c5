"""Per-token values that are computed from hidden states without gradient: logprobs, entropy, top ids and divergences.

Like the loss, these functions hold the logits of only one block of tokens at a time. They share these arguments:

- `hidden`: [tokens, hidden], a model's last hidden states.
- `head`: that model's LM head.
- `ids`: [tokens], the sampled ids.
- `width`: how many of the head's logits to use.
- `chunk_size`: the most tokens whose logits may exist at once.
"""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from opsd.config import LossSettings
from opsd.models import Head
from opsd.objectives.divergence import divergence
from opsd.objectives.logits import LogitsMaker
from opsd.objectives.sizes import piece_tokens, slices
from opsd.objectives.targets import TeacherOutput
from opsd.objectives.teacher_logits import TeacherLogits
from opsd.objectives.variants import Variant, variant_divergence
from opsd.plugins import STUDENT, TEACHER, logprobs_at
from opsd.types import TopK


@torch.no_grad()
def token_logprobs(
    hidden: Tensor, head: Head, ids: Tensor, temperatures: Tensor, width: int, chunk_size: int
) -> Tensor:
    """Return each token's logprob of its sampled id, as [tokens] on the CPU.

    Args:
        hidden: [tokens, hidden], a model's last hidden states.
        head: That model's LM head.
        ids: [tokens], the sampled ids.
        temperatures: [tokens], by which each token's logits are divided.
        width: How many of the head's logits to normalize over.
        chunk_size: The most tokens whose logits may exist at once.
    """
    ids = ids.to(hidden.device, non_blocking=True)
    return _gather_logprobs(_logits_in_pieces(hidden, head, width, chunk_size), ids, temperatures)


@torch.no_grad()
def logprobs_and_entropy(
    hidden: Tensor, head: Head, ids: Tensor, temperatures: Tensor, width: int, chunk_size: int
) -> tuple[Tensor, Tensor]:
    """Return each token's logprob of its sampled id and its entropy, both as [tokens] on the CPU.

    The arguments are those of `token_logprobs`. The logits are computed once for both results.
    """
    ids = ids.to(hidden.device, non_blocking=True)
    temperatures = temperatures.to(hidden.device, non_blocking=True)
    logprobs, entropy = hidden.new_empty(2, len(hidden), dtype=torch.float32)
    for piece, logits in _logits_in_pieces(hidden, head, width, chunk_size):
        all_logprobs = logits.div_(temperatures[piece, None]).log_softmax(-1)  # [piece, vocab]
        logprobs[piece] = all_logprobs.gather(1, ids[piece, None])[:, 0]
        entropy[piece] = -all_logprobs.exp().mul_(all_logprobs).sum(-1)
    return logprobs.cpu(), entropy.cpu()


@torch.no_grad()
def teacher_logprobs(
    hidden: Tensor, head: Head, teacher: TeacherOutput, ids: Tensor, temperatures: Tensor, width: int, chunk_size: int
) -> Tensor:
    """Return each sampled id's logprob under a teacher's distribution as the loss sees it, as [tokens] on the CPU.

    `hidden` and `head` are the student's, whose logits are needed to map the teacher's output to the student's
    vocabulary. The other arguments are those of `token_logprobs`.
    """
    ids = ids.to(hidden.device, non_blocking=True)
    paired_pieces = _paired_logits_in_pieces(hidden, head, teacher, ids, width, chunk_size)
    teacher_pieces = ((piece, teacher_logits) for piece, _, teacher_logits in paired_pieces)
    return _gather_logprobs(teacher_pieces, ids, temperatures)


@torch.no_grad()
def likeliest_ids(hidden: Tensor, head: Head, count: int, width: int, chunk_size: int) -> Tensor:
    """Return the `count` likeliest of the first `width` ids at each token, as [tokens, count] on the CPU.

    `hidden` is [tokens, hidden], and at most `chunk_size` tokens' logits exist at once.
    """
    count = min(count, width)
    top_ids = hidden.new_empty(len(hidden), count, dtype=torch.long)
    for piece, logits in _logits_in_pieces(hidden, head, width, chunk_size):
        top_ids[piece] = logits.topk(count).indices
    return top_ids.cpu()


@torch.no_grad()
def forward_and_reverse_kl(
    hidden: Tensor, head: Head, teacher: TeacherOutput, ids: Tensor, width: int, settings: LossSettings
) -> list[tuple[float, float]]:
    """Return each token's forward KL(teacher || student) and reverse KL(student || teacher), at `loss.temperature`.

    `hidden` and `head` are the student's, and `ids` are the sampled ids.
    """
    temperature = settings.temperature
    kl_pairs: list[tuple[float, float]] = []
    pieces = _paired_logits_in_pieces(hidden, head, teacher, ids, width, settings.chunk_size)
    for _, student_logits, teacher_logits in pieces:
        metrics = divergence(student_logits / temperature, teacher_logits / temperature, beta=0).metrics
        kl_pairs += zip(metrics["kl/forward"].tolist(), metrics["kl/reverse"].tolist(), strict=True)
    return kl_pairs


@torch.no_grad()
def token_divergences(
    hidden: Tensor, head: Head, teacher: TeacherOutput, ids: Tensor, width: int, settings: LossSettings
) -> Tensor:
    """Return each token's divergence from a teacher as the loss's settings define it, as float64 [tokens] on the CPU.

    `hidden` and `head` are the student's, and `ids` are the sampled ids.
    """
    token_values = hidden.new_empty(len(hidden), dtype=torch.float64)
    support = None
    if isinstance(teacher, TopK) and teacher.support.numel():
        support = teacher.support.to(hidden.device)

    pieces = _paired_logits_in_pieces(hidden, head, teacher, ids, width, settings.chunk_size)
    for piece, student_logits, teacher_logits in pieces:
        piece_support = None if support is None else support[piece]
        token_values[piece] = _configured_divergence(settings, student_logits, teacher_logits, piece_support)
    return token_values.cpu()


def _configured_divergence(
    settings: LossSettings, student_logits: Tensor, teacher_logits: Tensor, support: Tensor | None = None
) -> Tensor:
    """Return the divergence that `distil` minimizes under these settings, as [tokens], from [tokens, vocab] logits.

    `support` has the ids that a top-k divergence must choose from, if the teacher scored only some.
    """
    student_logits = student_logits / settings.temperature
    teacher_logits = teacher_logits / settings.temperature
    if settings.clip or settings.top_k:
        return variant_divergence(student_logits, teacher_logits, Variant.of(settings), support)
    # The sampled-token loss minimizes the reverse KL. Its own value is a surrogate, valid only for sampled tokens.
    beta = 1 if settings.sampled_token else settings.beta
    return divergence(student_logits, teacher_logits, beta).loss


def _gather_logprobs(pieces: Iterable[tuple[slice, Tensor]], ids: Tensor, temperatures: Tensor) -> Tensor:
    """Collect the logprobs of `ids` at their `temperatures` from pieces of logits, as [tokens] on the CPU.

    Each piece is a slice of the tokens with its [piece, vocab] logits, which are overwritten. `ids` must be on their
    device.
    """
    temperatures = temperatures.to(ids.device, non_blocking=True)
    logprobs = ids.new_empty(len(ids), dtype=torch.float32)
    for piece, logits in pieces:
        logits.div_(temperatures[piece, None])
        logprobs[piece] = logprobs_at(logits, ids[piece])
    return logprobs.cpu()


def _logits_in_pieces(hidden: Tensor, head: Head, width: int, chunk_size: int) -> Iterator[tuple[slice, Tensor]]:
    """Apply an LM head a block at a time, and yield small slices of the tokens with their [piece, width] logits."""
    maker = LogitsMaker(width, min(chunk_size, len(hidden)), hidden.device)
    piece_size = piece_tokens(width, hidden.device)
    for block in slices(0, len(hidden), maker.block_size):
        logits = maker.logits(STUDENT, hidden[block], head)
        pieces = slices(block.start, block.stop, piece_size)
        yield from zip(pieces, logits.split(piece_size), strict=True)


def _paired_logits_in_pieces(
    hidden: Tensor, head: Head, teacher: TeacherOutput, ids: Tensor, width: int, chunk_size: int
) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Yield small slices of the tokens, each with the student's and the teacher's [piece, width] logits.

    `hidden` and `head` are the student's. The teacher's logits are mapped to the student's vocabulary.
    """
    maker = LogitsMaker(width, min(chunk_size, len(hidden)), hidden.device)
    teachers = TeacherLogits(maker)
    ids = ids.to(hidden.device, non_blocking=True)
    if isinstance(teacher, TopK):
        teacher = teacher.to(hidden.device)

    piece_size = piece_tokens(width, hidden.device)
    for block in slices(0, len(hidden), maker.block_size):
        student_logits = maker.logits(STUDENT, hidden[block], head)
        teacher_logits = teachers.compute(TEACHER, teacher[block], student_logits, ids[block]).logits
        pieces = slices(block.start, block.stop, piece_size)
        yield from zip(pieces, student_logits.split(piece_size), teacher_logits.split(piece_size), strict=True)
