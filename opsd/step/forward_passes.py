"""Passes ahead of an update: the sampled tokens' log-probabilities under any model, and the student's likeliest ids."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from opsd.batching import micro_batches_needed, pack, plan_micro_batches
from opsd.models import Head
from opsd.objectives import likeliest_ids, policy_temperature, token_logprobs
from opsd.plugins import STUDENT
from opsd.setup.run import Components
from opsd.step.meter import StepMeter
from opsd.teacher import score_each
from opsd.types import Group, MicroBatch, Target, TopK

Logprobs = dict[int, Tensor]  # by the sample's index in the step


def measure_logprobs(
    components: Components, groups: Sequence[Group], role: str, meter: StepMeter, as_served: bool = False
) -> Logprobs:
    """A pass without gradient. Each rank takes it at its own pace, as it does sampling.

    `as_served` takes them as vLLM reports them: over the whole head, and at a temperature of 1.
    """
    config, models = components.config, components.models
    batches = _batches(components, groups)

    def of_teachers() -> Iterator[tuple[Sequence[Target], tuple[Tensor, Head] | TopK]]:
        passes = score_each(models.all_teachers, batches, lambda _: [role], partial(meter.phase, "teacher"))
        for batch, states in zip(batches, passes, strict=True):
            for own in models.all_teachers:
                if targets := [target for target in _targets(batch) if states.has(own, target)]:
                    yield targets, states.of(own, targets)

    def measure(passes: Iterator[tuple[Sequence[Target], tuple[Tensor, Head] | TopK]]) -> Logprobs:
        logprobs: Logprobs = {}
        with components.world.sampling(), torch.no_grad():
            for targets, scores in passes:
                found = scores.logprobs[:, 0] if isinstance(scores, TopK) else from_states(targets, *scores)
                logprobs |= _by_sample(targets, found)
        return logprobs

    def from_states(targets: Sequence[Target], hidden: Tensor, head: Head) -> Tensor:
        samples = [target.sample for target in targets]
        ids = torch.tensor([token for sample in samples for token in sample.ids])
        heat = torch.cat([torch.full([len(each.ids)], policy_temperature(each, config)) for each in samples])
        heat, width = (torch.ones_like(heat), len(head.weight)) if as_served else (heat, models.width)
        return token_logprobs(hidden, head, ids, heat, width, config.loss.chunk_tokens)

    if role != STUDENT:
        with meter.phase("teacher"):
            return measure(of_teachers())
    with meter.phase("student"), components.student_at_own_pace(gathered=False):
        return measure(_student_passes(components, batches))


def with_student_top_k(components: Components, groups: Sequence[Group], meter: StepMeter) -> Sequence[Group]:
    """A served teacher must be told which ids to score. That takes a pass of the student before each update."""
    settings, models, ids = components.config.loss, components.models, dict[int, Tensor]()
    if not (models.served and settings.top_k and settings.names_student_top_k):
        return groups
    at_own_pace = components.student_at_own_pace(gathered=False)
    with meter.phase("student"), at_own_pace, components.world.sync_errors(), torch.no_grad():
        for targets, states in _student_passes(components, _batches(components, groups)):
            ids |= _by_sample(targets, likeliest_ids(*states, settings.top_k, models.width, settings.chunk_tokens))
    return [
        group.with_targets([replace(each, student_top_k=ids[each.sample.index]) for each in group.targets])
        for group in groups
    ]


def _batches(components: Components, groups: Sequence[Group]) -> list[MicroBatch]:
    return plan_micro_batches(groups, components.config.train, micro_batches_needed(groups, components.config.train))


def _student_passes(
    components: Components, batches: Sequence[MicroBatch]
) -> Iterator[tuple[Sequence[Target], tuple[Tensor, Head]]]:
    backbone = components.models.student.network
    for batch in filter(None, batches):
        yield (
            _targets(batch),
            (backbone(packed=pack([(each.student, each.completions) for each in batch])), backbone.head),
        )


def _by_sample(targets: Sequence[Target], values: Tensor) -> dict[int, Tensor]:
    """Copies, since a view would carry all of its base to the other ranks."""
    parts = values.split([len(target.sample.ids) for target in targets])
    return {target.sample.index: own.clone() for target, own in zip(targets, parts, strict=True)}


def _targets(batch: MicroBatch) -> list[Target]:
    return [target for group in batch for target in group.targets]
