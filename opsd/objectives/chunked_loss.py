"""The loss from hidden states, in one pass over the vocabulary.

A chunk of tokens at a time, it takes both heads' logits, the divergence and the gradients. No logits are kept for the
backward pass, so working memory does not grow with the number of tokens.
"""

from functools import reduce
from typing import Any

import torch
from torch import Tensor

from opsd.config import LossSettings
from opsd.models import Head, times_transposed
from opsd.objectives.divergence import compiled_divergence, divergence
from opsd.objectives.targets import Targets
from opsd.objectives.token_stats import Probabilities, TokenStats
from opsd.objectives.variants import variant_divergence

# A CPU takes the element-wise work in pieces of about this many logits, which stay in its cache.
_CACHED_LOGITS = 300_000


def token_loss(
    hidden: Tensor,
    head: Head,
    teacher_hidden: Tensor | None,
    teacher_head: Head | None,
    targets: Targets,
    settings: LossSettings,
) -> tuple[Tensor, TokenStats]:
    """`teacher_hidden` may cover only the first tokens. The wider of the two heads is cut to the narrower."""
    stats, targets = TokenStats.zeros(len(hidden), hidden.device, targets.explained), targets.to(hidden.device)
    width = min(len(each.weight) for each in (head, teacher_head) if each)
    hidden_gradient = torch.empty_like(hidden)
    weight_gradient, bias_gradient = (
        torch.zeros_like(each, dtype=torch.float32) if each is not None and each.requires_grad else None
        for each in (head.weight, head.bias)
    )
    scored, size = 0 if teacher_hidden is None else len(teacher_hidden), settings.chunk_tokens
    with torch.no_grad():
        ours, theirs = head.cut(width).map(_operand), teacher_head and teacher_head.cut(width).map(_operand)
        for chunk in (*_slices(0, scored, size), *_slices(scored, len(hidden), size)):
            states, teacher_logits = _operand(hidden[chunk]), None
            if teacher_hidden is not None and theirs and chunk.start < scored:
                teacher_logits = theirs.finish(_product(_operand(teacher_hidden[chunk]), theirs.weight))
            logits = ours.finish(_product(states, ours.weight))
            slopes = ours.slopes(logits)
            gradient = _gradient(logits, teacher_logits, targets[chunk], settings, stats[chunk])
            gradient = (gradient if slopes is None else gradient.mul_(slopes)).to(states.dtype)
            hidden_gradient[chunk] = _product(gradient, ours.weight.T)
            if weight_gradient is not None:
                _add_product(weight_gradient[:width], gradient.T, states)
            if bias_gradient is not None:
                bias_gradient[:width] += gradient.sum(0, dtype=torch.float32)
            del logits, slopes, gradient  # before the next chunk's are made
    gradients = [None if each is None else each.to(head.weight.dtype) for each in (weight_gradient, bias_gradient)]
    return _KnownGradients.apply(hidden, head.weight, head.bias, stats, [hidden_gradient, *gradients]), stats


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


def _slices(start: int, end: int, size: int) -> list[slice]:
    return [slice(at, min(at + size, end)) for at in range(start, end, size)]


def _gradient(
    logits: Tensor, teacher_logits: Tensor | None, targets: Targets, settings: LossSettings, stats: TokenStats
) -> Tensor:
    """Fills in `stats`, and overwrites `logits` with the loss's gradient in them."""
    size = torch.get_num_threads() * max(1, _CACHED_LOGITS // logits.shape[1]) if logits.is_cpu else len(logits)
    for piece in _slices(0, len(logits), size):
        student, teacher = logits[piece], None if teacher_logits is None else teacher_logits[piece]
        own_targets, own_stats, gradients = targets[piece], stats[piece], []
        if own_stats.probabilities:
            _note_probabilities(student, teacher, own_targets.ids, own_stats.probabilities)
        if teacher is not None:
            gradients.append(_distil(student, teacher, own_targets, settings, own_stats))
        if teacher is None or targets.uses_log_probabilities:
            gradients.append(_reinforce(student, teacher, own_targets, settings, own_stats))
        student.copy_(reduce(Tensor.add_, gradients))
    return logits


def _note_probabilities(logits: Tensor, teacher_logits: Tensor | None, ids: Tensor, noted: Probabilities) -> None:
    noted.student[:] = _at(logits.softmax(-1), ids)
    if teacher_logits is not None:
        teacher = teacher_logits.softmax(-1)
        noted.teacher[:] = _at(teacher, ids)
        noted.top_probabilities[:], noted.top_ids[:] = teacher.topk(noted.top_ids.shape[1])


def _distil(
    logits: Tensor, teacher_logits: Tensor, targets: Targets, settings: LossSettings, stats: TokenStats
) -> Tensor:
    """Returns the gradient in the logits. The metrics are of the plain divergence, even if a variant is trained."""
    if settings.temperature != 1:
        logits, teacher_logits = logits / settings.temperature, teacher_logits / settings.temperature
    measure = compiled_divergence() if settings.compile else divergence
    loss, gradient, metrics = measure(logits, teacher_logits, settings.beta)
    if settings.clip or settings.top_k or settings.sampled_token:
        loss, gradient = variant_divergence(logits, teacher_logits, targets.ids, settings)
    for name, values in metrics.items():
        stats.metrics[name][:] = values
    stats.divergence[:] = loss
    stats.losses["distil"][:] = stats.divergence * targets.weights["distil"]
    return gradient.mul_(targets.weights["distil"][:, None] / settings.temperature)


def _reinforce(
    logits: Tensor, teacher_logits: Tensor | None, targets: Targets, settings: LossSettings, stats: TokenStats
) -> Tensor:
    """Returns the gradient in the logits of GRPO, SFT and RLSD, which are each a weight times -log S(token).

    Samples come from the weights that they train, so GRPO's probability ratio is 1, and needs no clipping.
    """
    ids, temperatures, rlsd_lambda = targets.ids, targets.temperatures, targets.rlsd_lambda
    log_student = (logits / temperatures[:, None]).log_softmax(-1)
    student, chosen = log_student.exp(), _at(log_student, ids)
    grpo, sft, rlsd = (targets.weights[name] for name in ("grpo", "sft", "rlsd"))
    if teacher_logits is None:
        stats.metrics["entropy/student"][:] = -(student * log_student).sum(-1) * (sft == 0)
    else:
        teachers = _at((teacher_logits / temperatures[:, None]).log_softmax(-1), ids)
        evidence = (rlsd.sign() * (teachers - chosen)).exp().clamp(1 - settings.rlsd_clip, 1 + settings.rlsd_clip)
        rlsd = rlsd * (1 - rlsd_lambda + rlsd_lambda * evidence)
    for name, weights in (("grpo", grpo), ("sft", sft), ("rlsd", rlsd)):
        stats.losses[name][:] = -weights * chosen
    student.scatter_add_(1, ids[:, None], -torch.ones_like(chosen)[:, None])
    return student.mul_(((grpo + sft + rlsd) / temperatures)[:, None])


def _at(values: Tensor, ids: Tensor) -> Tensor:
    return values.gather(1, ids[:, None])[:, 0]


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
