"""The loss from hidden states, in one pass over the vocabulary.

A chunk of tokens at a time, it takes both heads' logits, the divergence and the gradients. No logits are kept for the
backward pass, so working memory does not grow with the number of tokens.
"""

from functools import reduce
from typing import Any

import torch
from torch import Tensor

from opsd.config.methods import LossSettings
from opsd.models.cpu_matmul import times_transposed
from opsd.objectives.divergence import METRICS, compiled_divergence, divergence
from opsd.objectives.targets import Targets
from opsd.objectives.variants import variant_divergence
from opsd.types import Weights

# What is reported of each token. An objective's row is the token's weighted part of the loss.
ROWS = (*METRICS, *Weights._fields)
_DISTIL, _GRPO, _SFT, _RLSD = range(len(METRICS), len(ROWS))
# Explained targets add rows: both models' probability of the token, then the teacher's likeliest ids and theirs.
PREFERRED = 5
_EXPLANATION_ROWS = 2 + 2 * PREFERRED

# A CPU takes the element-wise work in pieces of about this many logits, which stay in its cache.
_CACHED_LOGITS = 300_000


def token_loss(
    hidden: Tensor,
    head: Tensor,
    teacher_hidden: Tensor | None,
    teacher_head: Tensor | None,
    targets: Targets,
    settings: LossSettings,
) -> tuple[Tensor, Tensor]:
    """The loss, and [`ROWS`, tokens]. The teacher's states are of the first tokens. Heads are cut to the narrower."""
    return _ChunkedLoss.apply(hidden, head, teacher_hidden, teacher_head, targets, settings)


class _ChunkedLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        head: Tensor,
        teacher_hidden: Tensor | None,
        teacher_head: Tensor | None,
        targets: Targets,
        settings: LossSettings,
    ) -> tuple[Tensor, Tensor]:
        width = len(head) if teacher_head is None else min(len(head), len(teacher_head))
        cut_head = _operand(head[:width])
        teacher_head = None if teacher_head is None else _operand(teacher_head[:width])
        by_token = hidden.new_zeros(len(ROWS) + targets.explained * _EXPLANATION_ROWS, len(hidden), dtype=torch.float64)
        hidden_gradient = torch.empty_like(hidden)
        head_gradient = torch.zeros_like(head, dtype=torch.float32) if ctx.needs_input_grad[1] else None
        targets = targets.to(hidden.device)

        scored, size = 0 if teacher_hidden is None else len(teacher_hidden), settings.chunk_tokens
        for chunk in (*_slices(0, scored, size), *_slices(scored, len(hidden), size)):
            states, teacher_logits = _operand(hidden[chunk]), None
            if teacher_hidden is not None and teacher_head is not None and chunk.start < scored:
                teacher_logits = _product(_operand(teacher_hidden[chunk]), teacher_head)
            logits = _product(states, cut_head)
            gradient = _gradient(logits, teacher_logits, targets[chunk], settings, by_token[:, chunk]).to(states.dtype)
            hidden_gradient[chunk] = _product(gradient, cut_head.T)
            if head_gradient is not None:
                _add_product(head_gradient[:width], gradient.T, states)
            del logits, gradient  # before the next chunk's are made

        ctx.gradients = [hidden_gradient, None if head_gradient is None else head_gradient.to(head.dtype)]
        ctx.mark_non_differentiable(by_token)
        return by_token[_DISTIL : len(ROWS)].sum().float(), by_token

    @staticmethod
    def backward(ctx: Any, *output_gradients: Tensor) -> tuple[Tensor | None, ...]:
        # In place and handed over, since the head's is the largest tensor of a step.
        gradients = [None if each is None else each.mul_(output_gradients[0]) for each in ctx.gradients]
        del ctx.gradients
        return (*gradients, None, None, None, None)


def _slices(start: int, end: int, size: int) -> list[slice]:
    return [slice(at, min(at + size, end)) for at in range(start, end, size)]


def _gradient(
    logits: Tensor, teacher_logits: Tensor | None, targets: Targets, settings: LossSettings, rows: Tensor
) -> Tensor:
    """Fills in `rows`, and writes the gradient in the logits over them."""
    size = torch.get_num_threads() * max(1, _CACHED_LOGITS // logits.shape[1]) if logits.is_cpu else len(logits)
    for piece in _slices(0, len(logits), size):
        ours, theirs = logits[piece], None if teacher_logits is None else teacher_logits[piece]
        told, gradients = targets[piece], []
        if targets.explained:
            _explain(ours, theirs, told.ids, rows[len(ROWS) :, piece])
        if theirs is not None:
            gradients.append(_distil(ours, theirs, told.ids, told.weights[:, 0], settings, rows[:, piece]))
        if theirs is None or targets.uses_log_probabilities:
            gradients.append(_reinforce(ours, theirs, told, settings, rows[:, piece]))
        ours.copy_(reduce(Tensor.add_, gradients))
    return logits


def _explain(logits: Tensor, teacher_logits: Tensor | None, ids: Tensor, rows: Tensor) -> None:
    rows[0] = logits.softmax(-1).gather(1, ids[:, None])[:, 0]
    if teacher_logits is not None:
        teacher = teacher_logits.softmax(-1)
        rows[1] = teacher.gather(1, ids[:, None])[:, 0]
        rows[2 + PREFERRED :], rows[2 : 2 + PREFERRED] = (each.T for each in teacher.topk(PREFERRED))


def _distil(
    logits: Tensor, teacher_logits: Tensor, ids: Tensor, weights: Tensor, settings: LossSettings, rows: Tensor
) -> Tensor:
    """Fills in `rows`, and returns the gradient in the logits. The metrics are always of the plain divergence."""
    if settings.temperature != 1:
        logits, teacher_logits = logits / settings.temperature, teacher_logits / settings.temperature
    measure = compiled_divergence() if settings.compile else divergence
    rows[: len(METRICS)], gradient = measure(logits, teacher_logits, settings.beta)
    if settings.clip or settings.top_k or settings.sampled_token:
        rows[0], gradient = variant_divergence(logits, teacher_logits, ids, settings)
    rows[_DISTIL] = rows[0] * weights
    return gradient.mul_(weights[:, None] / settings.temperature)


def _reinforce(
    logits: Tensor, teacher_logits: Tensor | None, targets: Targets, settings: LossSettings, rows: Tensor
) -> Tensor:
    """Likewise for the objectives that are a weight times -log S(y).

    Samples come from the weights that they train, so GRPO's probability ratio is 1, and needs no clipping.
    """
    ids, temperatures, rlsd_lambda = targets.ids, targets.temperatures, targets.rlsd_lambda
    log_student = (logits / temperatures[:, None]).log_softmax(-1)
    student, chosen = log_student.exp(), log_student.gather(1, ids[:, None])[:, 0]
    _, grpo, sft, rlsd = targets.weights.T
    if teacher_logits is None:
        rows[METRICS.index("entropy/student")] = -(student * log_student).sum(-1) * (sft == 0)
    else:
        teachers = (teacher_logits / temperatures[:, None]).log_softmax(-1).gather(1, ids[:, None])[:, 0]
        evidence = (rlsd.sign() * (teachers - chosen)).exp().clamp(1 - settings.rlsd_clip, 1 + settings.rlsd_clip)
        rlsd = rlsd * (1 - rlsd_lambda + rlsd_lambda * evidence)
    rows[_GRPO], rows[_SFT], rows[_RLSD] = -grpo * chosen, -sft * chosen, -rlsd * chosen
    student.scatter_add_(1, ids[:, None], -torch.ones_like(chosen)[:, None])
    return student.mul_(((grpo + sft + rlsd) / temperatures)[:, None])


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
        total += _product(first, second.T)
