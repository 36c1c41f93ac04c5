"""The loss from hidden states, in one pass over the vocabulary.

A chunk of tokens at a time, it takes both heads' logits, the divergence and the gradients. No logits are kept for the
backward pass, so working memory does not grow with the number of tokens.
"""

from typing import Any

import torch
from torch import Tensor

from opsd.config.schema import LossSettings
from opsd.objectives.divergence import METRICS, divergence


def distillation_loss(
    hidden: Tensor, head: Tensor, teacher_hidden: Tensor, teacher_head: Tensor, weights: Tensor, settings: LossSettings
) -> tuple[Tensor, Tensor]:
    """The weighted sum over tokens, and `METRICS` as [metrics, tokens]. Both heads are cut to the narrower."""
    return _ChunkedLoss.apply(hidden, head, teacher_hidden, teacher_head, weights, settings)


class _ChunkedLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        head: Tensor,
        teacher_hidden: Tensor,
        teacher_head: Tensor,
        weights: Tensor,
        settings: LossSettings,
    ) -> tuple[Tensor, Tensor]:
        width = min(len(head), len(teacher_head))
        cut_head, teacher_head = _operand(head[:width]), _operand(teacher_head[:width])
        by_token = weights.new_empty(len(METRICS), len(hidden), dtype=torch.float64)
        hidden_gradient = torch.empty_like(hidden)
        head_gradient = torch.zeros_like(head, dtype=torch.float32) if ctx.needs_input_grad[1] else None

        for start in range(0, len(hidden), settings.chunk_tokens):
            chunk = slice(start, start + settings.chunk_tokens)
            states = _operand(hidden[chunk])
            metrics, gradient = divergence(
                _logits(states, cut_head, settings.temperature),
                _logits(_operand(teacher_hidden[chunk]), teacher_head, settings.temperature),
                settings.beta,
            )
            by_token[:, chunk] = metrics
            gradient = gradient.mul_(weights[chunk, None] / settings.temperature).to(states.dtype)
            hidden_gradient[chunk] = _matmul(gradient, cut_head)
            if head_gradient is not None:
                _add_product(head_gradient[:width], gradient.T, states)

        ctx.save_for_backward(hidden_gradient, None if head_gradient is None else head_gradient.to(head.dtype))
        ctx.mark_non_differentiable(by_token)
        return (by_token[0] @ weights.double()).float(), by_token

    @staticmethod
    def backward(ctx: Any, *output_gradients: Tensor) -> tuple[Tensor | None, ...]:
        gradients = [None if saved is None else saved * output_gradients[0] for saved in ctx.saved_tensors]
        return (*gradients, None, None, None, None)


def _operand(tensor: Tensor) -> Tensor:
    """Only CUDA can multiply bfloat16 matrices into a float32 result."""
    return tensor if tensor.is_cuda else tensor.float()


def _matmul(first: Tensor, second: Tensor) -> Tensor:
    """In float32: a logit near 20 rounded to bfloat16 is off by up to 0.06, which is more than a small divergence."""
    return first @ second if first.dtype == torch.float32 else torch.mm(first, second, out_dtype=torch.float32)


def _logits(states: Tensor, head: Tensor, temperature: float) -> Tensor:
    logits = _matmul(states, head.T)
    return logits if temperature == 1 else logits.div_(temperature)


def _add_product(total: Tensor, first: Tensor, second: Tensor) -> None:
    if first.dtype == torch.float32:
        total.addmm_(first, second)
    else:
        total += _matmul(first, second)
