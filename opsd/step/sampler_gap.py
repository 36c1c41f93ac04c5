"""The check of vLLM's logprobs against the student's, and the importance ratios that correct for their difference."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from opsd.config import RolloutSettings
from opsd.errors import SharedError
from opsd.step.samples import Logprobs


@dataclass(frozen=True)
class SamplerGap:
    """The difference between vLLM's distribution and the student's on a step's samples. It is empty without vLLM."""

    metrics: dict[str, float] = field(default_factory=dict)
    # [ids that vLLM sampled], by `Sample.index`: each token's capped importance ratio, under `rollout.importance_cap`.
    importance: dict[int, Tensor] = field(default_factory=dict)


def check_sampler_gap(log_ratios: Logprobs, settings: RolloutSettings, step: int) -> SamplerGap:
    """Check that vLLM sampled from the student's distribution, and compute importance ratios if they are enabled.

    A token's importance ratio is `min(p_student / p_vllm, rollout.importance_cap)`.

    Args:
        log_ratios: The student's logprobs minus vLLM's, for the checked samples of all ranks.
        settings: The rollout settings.
        step: The number of the step, for the error message.

    Raises:
        SharedError: If the mean absolute log-ratio is above `rollout.max_logprob_gap`, or is NaN.
    """
    if not log_ratios:
        return SamplerGap()
    all_log_ratios = torch.cat(list(log_ratios.values()))
    gap = all_log_ratios.abs().mean().item()
    if not gap <= settings.max_logprob_gap:  # written this way so that NaN fails too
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
