"""The loss from hidden states, in one pass over the vocabulary.

A chunk of tokens at a time, it takes both heads' logits, the divergence and the gradients. No logits are kept for the
backward pass, so working memory does not grow with the number of tokens.
"""

from functools import reduce
from typing import Any

import torch
from torch import Tensor

from opsd.config.schema import LossSettings
from opsd.objectives.divergence import METRICS, divergence
from opsd.objectives.targets import Targets
from opsd.objectives.variants import variant_divergence
from opsd.types import Weights

# What is reported of each token. An objective's row is the token's weighted part of the loss.
ROWS = (*METRICS, *Weights._fields)
_DISTIL, _GRPO, _SFT, _RLSD = range(len(METRICS), len(ROWS))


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
        by_token = hidden.new_zeros(len(ROWS), len(hidden), dtype=torch.float64)
        hidden_gradient = torch.empty_like(hidden)
        head_gradient = torch.zeros_like(head, dtype=torch.float32) if ctx.needs_input_grad[1] else None
        ids, weights, temperatures = (
            each.to(hidden.device) for each in (targets.ids, targets.weights, targets.temperatures)
        )

        scored = 0 if teacher_hidden is None else len(teacher_hidden)
        for chunk in (*_chunks(0, scored, settings), *_chunks(scored, len(hidden), settings)):
            states, rows = _operand(hidden[chunk]), by_token[:, chunk]
            logits, teacher_logits, gradients = _matmul(states, cut_head.T), None, []
            if teacher_hidden is not None and teacher_head is not None and chunk.start < scored:
                teacher_logits = _matmul(_operand(teacher_hidden[chunk]), teacher_head.T)
                gradients.append(_distil(logits, teacher_logits, ids[chunk], weights[chunk, 0], settings, rows))
            if teacher_logits is None or targets.uses_log_probabilities:
                told = ids[chunk], weights[chunk], temperatures[chunk]
                gradients.append(_reinforce(logits, teacher_logits, *told, targets.rlsd_lambda, settings, rows))
            gradient = reduce(Tensor.add_, gradients).to(states.dtype)
            hidden_gradient[chunk] = _matmul(gradient, cut_head)
            if head_gradient is not None:
                _add_product(head_gradient[:width], gradient.T, states)

        ctx.save_for_backward(hidden_gradient, None if head_gradient is None else head_gradient.to(head.dtype))
        ctx.mark_non_differentiable(by_token)
        return by_token[_DISTIL:].sum().float(), by_token

    @staticmethod
    def backward(ctx: Any, *output_gradients: Tensor) -> tuple[Tensor | None, ...]:
        gradients = [None if saved is None else saved * output_gradients[0] for saved in ctx.saved_tensors]
        return (*gradients, None, None, None, None)


def _chunks(start: int, end: int, settings: LossSettings) -> list[slice]:
    return [slice(at, min(at + settings.chunk_tokens, end)) for at in range(start, end, settings.chunk_tokens)]


def _distil(
    logits: Tensor, teacher_logits: Tensor, ids: Tensor, weights: Tensor, settings: LossSettings, rows: Tensor
) -> Tensor:
    """Fills in `rows`, and returns the gradient in the logits. The metrics are always of the plain divergence."""
    if settings.temperature != 1:
        logits, teacher_logits = logits / settings.temperature, teacher_logits / settings.temperature
    rows[: len(METRICS)], gradient = divergence(logits, teacher_logits, settings.beta)
    if settings.clip or settings.top_k or settings.sampled_token:
        rows[0], gradient = variant_divergence(logits, teacher_logits, ids, settings)
    rows[_DISTIL] = rows[0] * weights
    return gradient.mul_(weights[:, None] / settings.temperature)


def _reinforce(
    logits: Tensor,
    teacher_logits: Tensor | None,
    ids: Tensor,
    weights: Tensor,
    temperatures: Tensor,
    rlsd_lambda: float,
    settings: LossSettings,
    rows: Tensor,
) -> Tensor:
    """Likewise for the objectives that are a weight times -log S(y).

    Samples come from the weights that they train, so GRPO's probability ratio is 1, and needs no clipping.
    """
    log_student = (logits / temperatures[:, None]).log_softmax(-1)
    student, chosen = log_student.exp(), log_student.gather(1, ids[:, None])[:, 0]
    _, grpo, sft, rlsd = weights.T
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


def _matmul(first: Tensor, second: Tensor) -> Tensor:
    """In float32: a logit near 20 rounded to bfloat16 is off by up to 0.06, which is more than a small divergence."""
    return first @ second if first.dtype == torch.float32 else torch.mm(first, second, out_dtype=torch.float32)


def _add_product(total: Tensor, first: Tensor, second: Tensor) -> None:
    if first.dtype == torch.float32:
        total.addmm_(first, second)
    else:
        total += _matmul(first, second)
