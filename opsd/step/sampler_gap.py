"""Checks vLLM's log-probabilities of a step's samples against the student's, and weighs tokens by their ratio."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from opsd.config import RolloutSettings
from opsd.errors import SharedError
from opsd.step.samples import Logprobs


@dataclass(frozen=True)
class SamplerGap:
    metrics: dict[str, float] = field(default_factory=dict)
    importance: dict[int, Tensor] = field(default_factory=dict)  # each loss id's weight, by the sample's index


def check_sampler_gap(log_ratios: Logprobs, settings: RolloutSettings, step: int) -> SamplerGap:
    """Refuse samples that the student would not have drawn. `log_ratios` is the student's less the sampler's."""
    if not log_ratios:
        return SamplerGap()
    all_log_ratios = torch.cat(list(log_ratios.values()))
    gap = all_log_ratios.abs().mean().item()
    if not gap <= settings.max_logprob_gap:  # NaN fails too
        raise SharedError(
            f"In step {step}, the vLLM server's log-probabilities are {gap:.3g} nats a token from the student's, "
            f"above rollout.max_logprob_gap ({settings.max_logprob_gap:g}). Its weights are stale or quantized, or "
            "its processor has other settings than student.processor, or it was started with another --logprobs-mode."
        )
    metrics = {"vllm/logprob_gap": gap, "vllm/logprob_gap_max": all_log_ratios.abs().max().item()}
    cap = settings.importance_cap
    if not cap:
        return SamplerGap(metrics)
    ratios = all_log_ratios.exp()
    metrics["vllm/importance_mean"] = ratios.clamp(max=cap).mean().item()
    metrics["vllm/importance_capped"] = (ratios > cap).double().mean().item()
    importance = {index: log_ratio.exp().clamp(max=cap) for index, log_ratio in log_ratios.items()}
    return SamplerGap(metrics, importance)
