"""The objectives that opsd ships. Each is a function of a `TokenBatch`, as a user's is."""

from typing import Any

import torch
from torch import Tensor

from opsd.config import Config, LossSettings
from opsd.objectives.compiling import fused
from opsd.objectives.divergence import divergence
from opsd.objectives.variants import Variant, variant_divergence
from opsd.plugins import REFERENCE, TEACHER, Reading, TokenBatch, logprobs_at


def distil(batch: TokenBatch, config: Config) -> Tensor:
    """Logs the metrics of the plain divergence, even if a variant is trained."""
    settings, student, teacher = config.loss, batch.student_logits, batch.teacher_logits
    if settings.temperature != 1:
        student, teacher = student / settings.temperature, teacher / settings.temperature
    loss, metrics = _fused(student, teacher, settings.beta, settings)
    support = None
    if served := batch._served:
        support = served.support.to(student.device) if served.support.numel() else None
        metrics["agreement/top1"] = student.argmax(-1) == served.ids[:, 1].to(student.device)
    for name, values in metrics.items():
        batch.log(name, values)
    if settings.sampled_token:
        ours, theirs = logprobs_at(student, batch.ids), logprobs_at(teacher, batch.ids)
        advantages, bound = (theirs - ours).detach(), settings.sampled_token_clamp
        advantages = advantages.clamp(-bound, bound) if bound else advantages
        return batch.policy_gradient(advantages) if config.clips_ratio else -advantages * ours
    if settings.clip or settings.top_k:
        return fused(variant_divergence, student, settings)(student, teacher, Variant.of(settings), support)
    return loss


def grpo(batch: TokenBatch, config: Config) -> Tensor:
    return batch.policy_gradient(batch.advantages)


def sft(batch: TokenBatch, config: Config) -> Tensor:
    return -batch.logprobs


def rlsd(batch: TokenBatch, config: Config) -> Tensor:
    settings, advantages = config.loss, batch.advantages
    share = settings.rlsd_lambda * max(0.0, 1 - (batch.step - 1) / settings.rlsd_steps)
    evidence = (advantages.sign() * (batch.logprobs_of(batch.teacher_logits) - batch.logprobs)).exp()
    factor = 1 - share + share * evidence.clamp(1 - settings.rlsd_clip, 1 + settings.rlsd_clip)
    return batch.policy_gradient(advantages * factor)


def kl(batch: TokenBatch, config: Config) -> Tensor:
    return _fused(batch.student_logits, batch.teachers["reference"], 1, config.loss)[0]


_TEACHER, _ADVANTAGE = Reading("logits", TEACHER), Reading("advantage")
# Each with what it reads. For a user's objective, a trial finds that out.
BUILT_IN = {
    "distil": (distil, {_TEACHER}),
    "grpo": (grpo, {_ADVANTAGE}),
    "sft": (sft, set()),
    "rlsd": (rlsd, {_TEACHER, _ADVANTAGE}),
    "kl": (kl, {Reading("logits", REFERENCE)}),
}


def _fused(student: Tensor, teacher: Tensor, beta: float, settings: LossSettings) -> tuple[Tensor, dict[str, Tensor]]:
    with torch.no_grad():
        loss, gradient, metrics = fused(divergence, student, settings)(student.detach(), teacher, beta)
    return _WithGradient.apply(student, loss, [gradient]), metrics


class _WithGradient(torch.autograd.Function):
    """Ties each token's loss to its logits, whose gradient came from the same pass."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, loss: Tensor, gradient: list[Tensor]) -> Tensor:
        (ctx.gradient,) = gradient
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, *weights: Tensor) -> tuple[Tensor, None, None]:
        return ctx.gradient.mul_(weights[0][:, None]), None, None
