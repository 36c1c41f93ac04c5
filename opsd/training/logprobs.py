"""The sampled tokens' log-probabilities under the student or a teacher, ahead of a step's updates."""

from collections.abc import Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from opsd.batching import micro_batches_needed, pack, plan_micro_batches
from opsd.models import Head
from opsd.objectives import policy_temperature, token_logprobs
from opsd.plugins import STUDENT
from opsd.teacher import score_each
from opsd.training.components import Components
from opsd.training.step_meter import StepMeter
from opsd.types import Group, MicroBatch, Target

Logprobs = dict[int, Tensor]  # by the sample's index in the step


def measure_logprobs(
    components: Components, groups: Sequence[Group], role: str, meter: StepMeter, as_served: bool = False
) -> Logprobs:
    """A pass without gradient. Each rank takes it at its own pace, as it does sampling.

    `as_served` takes them as vLLM reports them: over the whole head, and at a temperature of 1.
    """
    config, models = components.config, components.models
    batches = plan_micro_batches(groups, config.train, micro_batches_needed(groups, config.train))

    def of_student() -> Iterator[tuple[Sequence[Target], Tensor, Head]]:
        backbone = models.student.network
        for batch in filter(None, batches):
            hidden = backbone(packed=pack([(group.student, group.completions) for group in batch]))
            yield _targets(batch), hidden, backbone.head

    def of_teachers() -> Iterator[tuple[Sequence[Target], Tensor, Head]]:
        passes = score_each(models.teachers, batches, lambda _: [role], partial(meter.phase, "teacher"))
        for batch, states in zip(batches, passes, strict=True):
            for own in models.teachers:
                if targets := [target for target in _targets(batch) if states.has(own, target)]:
                    yield targets, *states.of(own, targets)

    def measure(passes: Iterator[tuple[Sequence[Target], Tensor, Head]]) -> Logprobs:
        logprobs: Logprobs = {}
        with components.world.sampling(), torch.no_grad():
            for targets, hidden, head in passes:
                samples = [target.sample for target in targets]
                ids = torch.tensor([token for sample in samples for token in sample.ids])
                heat = torch.cat([torch.full([len(each.ids)], policy_temperature(each, config)) for each in samples])
                heat, width = (torch.ones_like(heat), len(head.weight)) if as_served else (heat, models.width)
                found = token_logprobs(hidden, head, ids, heat, width, config.loss.chunk_tokens)
                for sample, own in zip(samples, found.split([len(each.ids) for each in samples]), strict=True):
                    logprobs[sample.index] = own.clone()  # a view would carry all of its base to the other ranks
        return logprobs

    if role != STUDENT:
        with meter.phase("teacher"):
            return measure(of_teachers())
    with meter.phase("student"), components.engine.gathered_parameters():
        return measure(of_student())


def _targets(batch: MicroBatch) -> list[Target]:
    return [target for group in batch for target in group.targets]
