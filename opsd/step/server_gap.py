"""Compares the servers' log-probabilities of a step's samples with the student's own."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from opsd.errors import SharedError
from opsd.plugins import STUDENT
from opsd.setup.run import Components
from opsd.step.forward_passes import measure_logprobs
from opsd.step.meter import StepMeter
from opsd.step.prompt_loader import PromptBatch
from opsd.step.samples import StepSamples
from opsd.types import Group, Target


@dataclass(frozen=True)
class ServerGap:
    metrics: dict[str, float] = field(default_factory=dict)
    importance: dict[int, Tensor] = field(default_factory=dict)  # each token's weight, by the sample's index


def measure_gap(components: Components, batch: PromptBatch, samples: StepSamples, meter: StepMeter) -> ServerGap:
    """It takes a pass of the student. Each prompt's first sample is enough for the check, but not for the weights."""
    if components.serving is None or not any(rollout.completions for rollout in samples.rollouts):
        return ServerGap()
    settings, groups, theirs = components.config.rollout, list[Group](), dict[int, list[float]]()
    for slot, encoded in batch.own.items():
        drawn = samples.groups[slot][: len(samples.rollouts[slot].completions)]
        if drawn := drawn if settings.importance_cap else drawn[:1]:
            group = Group(encoded.example, encoded.student, encoded.student, ())
            groups.append(group.with_targets([Target(sample, {}) for sample in drawn]))
            served = components.serving.engine.logprobs.get(encoded.student, ())
            theirs |= {sample.index: own for sample, own in zip(drawn, served, strict=False)}
    components.serving.engine.logprobs = {}  # its keys hold the step's pixels
    ours = measure_logprobs(components, groups, STUDENT, meter, as_served=True)
    own = {index: ours[index].double() - torch.tensor(each) for index, each in theirs.items()}
    log_ratios = dict(sorted(each for share in components.world.all_gather_dp(own) for each in share.items()))
    if not log_ratios:
        return ServerGap()

    every = torch.cat([*log_ratios.values()])
    gap = every.abs().mean().item()
    if not gap <= settings.max_logprob_gap:
        raise SharedError(
            f"In step {batch.step}, the vLLM server's log-probabilities are {gap:.3g} nats a token from the student's, "
            f"above rollout.max_logprob_gap ({settings.max_logprob_gap:g}). Its weights are stale or quantized, or "
            "its processor has other settings than student.processor, or it was started with another --logprobs-mode."
        )
    metrics = {"vllm/logprob_gap": gap, "vllm/logprob_gap_max": every.abs().max().item()}
    if not (cap := settings.importance_cap):
        return ServerGap(metrics)
    ratios = every.exp()
    metrics["vllm/importance_mean"] = ratios.clamp(max=cap).mean().item()
    metrics["vllm/importance_capped"] = (ratios > cap).double().mean().item()
    return ServerGap(metrics, {index: each.exp().clamp(max=cap) for index, each in log_ratios.items()})
