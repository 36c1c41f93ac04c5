"""The loss from hidden states, in one pass over the vocabulary.

A chunk of tokens at a time, it takes the heads' logits, the objectives and the gradients. No logits are kept for the
backward pass, so working memory does not grow with the number of tokens.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from opsd.config import LossSettings
from opsd.models import ALIGNMENT, Head, times_transposed
from opsd.objectives.divergence import divergence
from opsd.objectives.loss import Loss
from opsd.objectives.targets import Span
from opsd.objectives.token_stats import TokenStats
from opsd.plugins import logprobs_at
from opsd.types import TopK

# A CPU takes the element-wise work in pieces of about this many logits, which stay in its cache.
_CACHED_LOGITS = 300_000
_LEAST_TAIL = 1e-7  # what float32 log-probabilities cannot tell from none


def token_loss(hidden: Tensor, head: Head, spans: Sequence[Span], loss: Loss) -> tuple[Tensor, TokenStats]:
    """Return the spans' loss, which has its gradient, and each token's figures. `hidden` has their tokens in turn."""
    stats = TokenStats.zeros(len(hidden), loss.terms, hidden.device, loss.explained)
    width = loss.width
    hidden_gradient = torch.zeros_like(hidden)
    with torch.no_grad():
        prepared = cache(partial(_Prepared, width=width))
        student_head = prepared(head)
        rows = max(len(head.weight), len(student_head.weight))
        weight_gradient, bias_gradient = (
            each.new_zeros(rows, *each.shape[1:], dtype=torch.float32)
            if each is not None and each.requires_grad
            else None
            for each in (head.weight, head.bias)
        )
        for chunk, span in _chunks([span.to(hidden.device) for span in spans], loss.config.loss.chunk_size):
            states = _operand(hidden[chunk])
            padded, logits = student_head.logits(states)
            slopes = head.slopes(logits)
            _gradient(logits, cache(partial(_teacher_logits, span, prepared, logits)), span, loss, stats[chunk])
            if slopes is not None:
                logits.mul_(slopes)
            gradient = padded.to(states.dtype)
            hidden_gradient[chunk] = _product(gradient, student_head.weight.T)
            if weight_gradient is not None:
                _add_product(weight_gradient[: len(student_head.weight)], gradient.T, states)
            if bias_gradient is not None:
                bias_gradient[:width] += gradient[:, :width].sum(0, dtype=torch.float32)
            del padded, logits, slopes, gradient  # before the next chunk's are made
    totals = weight_gradient, bias_gradient
    gradients = [None if each is None else each[: len(head.weight)].to(head.weight.dtype) for each in totals]
    return _KnownGradients.apply(hidden, head.weight, head.bias, stats, [hidden_gradient, *gradients]), stats


@torch.no_grad()
def token_logprobs(hidden: Tensor, head: Head, ids: Tensor, temperatures: Tensor, width: int, size: int) -> Tensor:
    """Return the log-probabilities of `ids`, on the CPU. `size` tokens' logits exist at once."""
    prepared = _Prepared(head, width)
    ids = ids.to(hidden.device)
    temperatures = temperatures.to(hidden.device)
    logprobs = []
    for chunk in _slices(len(hidden), size):
        logits = prepared.logits(hidden[chunk])[1].div_(temperatures[chunk, None])
        logprobs.append(logprobs_at(logits, ids[chunk]))
    return torch.cat(logprobs).cpu()


@torch.no_grad()
def likeliest_ids(hidden: Tensor, head: Head, count: int, width: int, size: int) -> Tensor:
    """Return the likeliest ids at each token, as [tokens, count] on the CPU."""
    prepared = _Prepared(head, width)
    ids = [prepared.logits(hidden[chunk])[1].topk(min(count, width)).indices for chunk in _slices(len(hidden), size)]
    return torch.cat(ids).cpu()


@torch.no_grad()
def divergences(
    student: tuple[Tensor, Head], teacher: tuple[Tensor, Head], width: int, settings: LossSettings
) -> list[tuple[float, float]]:
    """Return each token's forward and reverse KL, from both models' hidden states and heads."""
    sides = [(hidden, _Prepared(head, width)) for hidden, head in (student, teacher)]
    found: list[tuple[float, float]] = []
    for chunk in _slices(len(student[0]), settings.chunk_size):
        logits = [head.logits(hidden[chunk])[1] / settings.temperature for hidden, head in sides]
        metrics = divergence(logits[0], logits[1], beta=0).metrics
        found += zip(metrics["kl/forward"].tolist(), metrics["kl/reverse"].tolist(), strict=True)
    return found


class _Prepared:
    """A head cut to the loss's width. For a GPU's matrix kernels, rows of zeros bring that to their alignment."""

    def __init__(self, head: Head, width: int) -> None:
        self._head = head.cut(width).map(_operand)
        self._width = width
        padding = _padding(self._head.weight)
        self.weight = pad(self._head.weight, (0, 0, 0, padding)) if padding else self._head.weight

    def logits(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """With the padding's zeros, and a view without them."""
        padded = _product(_operand(hidden), self.weight)
        return padded, self._head.finish(padded[:, : self._width])


class _KnownGradients(torch.autograd.Function):
    """Ties the loss to the hidden states and the head, whose gradients are already worked out."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, stats: TokenStats, gradients: list[Tensor | None]
    ) -> Tensor:
        ctx.gradients = gradients
        return torch.stack([*stats.losses.values()]).sum().float()

    @staticmethod
    def backward(ctx: Any, *output_gradients: Tensor) -> tuple[Tensor | None, ...]:
        # The head's gradient is the largest tensor of a step, so it is scaled in place and not kept here.
        gradients = [None if each is None else each.mul_(output_gradients[0]) for each in ctx.gradients]
        del ctx.gradients
        return (*gradients, None, None)


def _slices(length: int, size: int, start: int = 0) -> list[slice]:
    return [slice(start + at, start + min(at + size, length)) for at in range(0, length, size)]


def _chunks(spans: Sequence[Span], size: int) -> Iterator[tuple[slice, Span]]:
    """Each chunk's place among all the tokens, and its part of its span."""
    start = 0
    for span in spans:
        for place, place_in_span in zip(_slices(len(span), size, start), _slices(len(span), size), strict=True):
            yield place, span[place_in_span]
        start += len(span)


def _gradient(
    logits: Tensor, teacher_logits: Callable[[str], Tensor], span: Span, loss: Loss, stats: TokenStats
) -> None:
    """Fills in `stats`, and overwrites `logits` with the loss's gradient in them."""

    def of_piece(piece: slice, role: str) -> Tensor:
        return teacher_logits(role)[piece]

    size = torch.get_num_threads() * max(1, _CACHED_LOGITS // logits.shape[1]) if logits.is_cpu else len(logits)
    for piece in _slices(len(logits), size):
        logits[piece] = loss.gradient(logits[piece], partial(of_piece, piece), span[piece], stats[piece])


@torch.no_grad()
def _teacher_logits(span: Span, prepared: Callable[[Head], _Prepared], student_logits: Tensor, role: str) -> Tensor:
    output = span.teacher(role)
    if isinstance(output, TopK):
        return complete_distribution(output, student_logits)
    hidden, head = output
    return prepared(head).logits(hidden)[1]


@torch.no_grad()
def complete_distribution(served: TopK, student_logits: Tensor) -> Tensor:
    """Complete a served teacher's few log-probabilities to [tokens, vocabulary].

    The teacher's tail is shared out as the student shares its own. A divergence from the result is therefore the
    divergence over the scored ids and one bucket for all others.
    """
    ids = served.ids.to(student_logits.device)
    logprobs = served.logprobs.to(student_logits.device)
    sorted_ids, order = ids.sort(-1)
    is_first = sorted_ids.diff(prepend=sorted_ids[:, :1] - 1) != 0  # an id may be listed for several reasons
    scored_mass = (logprobs.gather(1, order).double().exp() * is_first).sum(-1, keepdim=True)
    tail_mass = (1 - scored_mass).clamp(min=_LEAST_TAIL)
    tail_logprobs = student_logits.scatter(1, ids, -torch.inf).log_softmax(-1).add_(tail_mass.log().float())
    return tail_logprobs.scatter_(1, ids, logprobs)


def _padding(weight: Tensor) -> int:
    return -len(weight) % ALIGNMENT if weight.is_cuda else 0


def _operand(tensor: Tensor) -> Tensor:
    """Only CUDA can multiply bfloat16 matrices into a float32 result."""
    return tensor if tensor.is_cuda else tensor.float()


def _product(first: Tensor, second: Tensor) -> Tensor:
    """`first @ second.T` in float32. A logit near 20 in bfloat16 is off by up to 0.06, more than a small divergence."""
    if first.dtype == torch.float32:
        return times_transposed(first, second)
    return torch.mm(first, second.T, out_dtype=torch.float32)


def _add_product(total: Tensor, first: Tensor, second: Tensor) -> None:
    if first.dtype == torch.float32:
        total.addmm_(first, second)
    else:
        torch.addmm(total, first, second, out_dtype=torch.float32, out=total)
