"""Decides each token's share of the loss and the update that trains it, before any backward pass."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from opsd.config import BY_ADVANTAGE
from opsd.objectives import call_token_weights, shares
from opsd.plugins import STUDENT, Plugin, Sample
from opsd.setup.run import Components
from opsd.step.forward_passes import Logprobs, measure_logprobs
from opsd.step.meter import StepMeter
from opsd.step.prompt_loader import PromptBatch
from opsd.step.samples import StepSamples, seed_plugins
from opsd.types import Example, Group, Target

Weights = Mapping[str, Mapping[Sample, float]]  # by objective


def weigh(
    components: Components,
    batch: PromptBatch,
    samples: StepSamples,
    groups: Sequence[Group],
    importance: Mapping[int, Tensor],
    meter: StepMeter,
) -> list[list[Group]]:
    """This rank's groups for each of the step's updates. A completion that has no loss is left out."""
    method, settings = components.method, components.config.train
    terms = {name: term for name, term in method.terms.items() if any(name in each.objectives for each in samples.all)}
    has_plugins = any(term.token_weights or isinstance(term.function, Plugin) for term in terms.values())
    read = method.logprobs if has_plugins else ()
    measured = {role: measure_logprobs(components, groups, role, meter) for role in sorted(read)}
    for role, own in measured.items():
        samples.note_logprobs(
            role, {key: each for share in components.world.all_gather_dp(own) for key, each in share.items()}
        )
    plugins = {name: term.token_weights for name, term in terms.items() if term.token_weights}
    given = _token_weights(components, batch.step, plugins, samples.all, meter)

    updates = []
    for slots in batch.mini_batches:
        members = [sample for slot in slots for sample in samples.groups[slot]]
        routed = {name: [sample for sample in members if name in sample.objectives] for name in terms}
        means = {name: shares(terms[name].reduction, own, len(batch.mini_batches)) for name, own in routed.items()}
        weighted = partial(_weighted, components, means, given, importance)
        updates.append(_trained([group for group in groups if group.targets[0].sample.group in slots], weighted))
    if _needs_ratio(components, terms):
        trained = [group for update in updates for group in update]
        old = measured[STUDENT] if STUDENT in measured else measure_logprobs(components, trained, STUDENT, meter)
        updates = [_trained(update, partial(_with_old_logprobs, old)) for update in updates]
    return updates * settings.ppo_epochs


def _token_weights(
    components: Components, step: int, plugins: Mapping[str, Plugin], samples: Sequence[Sample], meter: StepMeter
) -> dict[str, list[Tensor]]:
    """One rank calls each function, so that all have the same result."""

    def call() -> dict[str, list[Tensor]]:
        seed_plugins(components, step, "weights")
        given = {plugin: call_token_weights(plugin, tuple(samples)) for plugin in dict.fromkeys(plugins.values())}
        return {name: given[plugin] for name, plugin in plugins.items()}

    with meter.phase("reward"):
        return components.world.run_on_main(call) if plugins else {}


def _weighted(
    components: Components,
    means: Weights,
    given: Mapping[str, list[Tensor]],
    importance: Mapping[int, Tensor],
    example: Example,
    target: Target,
) -> Target:
    """A sample of zero advantage, or without a prompt for its teacher, counts in the mean as zero."""
    sample, weights = target.sample, {}
    for name in (name for name in means if name in sample.objectives):
        own = given[name][sample.index] if name in given else torch.ones(len(sample.ids), dtype=torch.float64)
        has_teachers = all(example.role_for(role) in target.teachers for role in components.method.terms[name].teachers)
        if has_teachers and own.any() and (name not in BY_ADVANTAGE or sample.advantage):
            weights[name] = own * (sample.objectives[name] * means[name][sample]) * importance.get(sample.index, 1)
    return replace(target, weights=weights)


def _with_old_logprobs(old: Logprobs, _: Example, target: Target) -> Target:
    return target if target.sample.is_reference else replace(target, old_logprobs=old[target.sample.index])


def _trained(groups: Sequence[Group], change: Callable[[Example, Target], Target]) -> list[Group]:
    changed = ((group, [change(group.example, target) for target in group.targets]) for group in groups)
    kept = (group.with_targets([target for target in targets if target.weights]) for group, targets in changed)
    return [group for group in kept if group.targets]


def _needs_ratio(components: Components, names: Collection[str]) -> bool:
    """A divergence over the whole vocabulary has none, unless `loss.ratio_cap` gives it one."""
    loss = components.config.loss
    without = {"sft"} if loss.ratio_cap else {"sft", "kl"} if loss.sampled_token else {"sft", "kl", "distil"}
    return components.config.train.updates_per_step > 1 and not without.issuperset(names)
