"""The stage that computes each token's weight in the loss, and assigns the samples to mini-batches.

An update's loss is the sum, over objectives and tokens, of `weight * token loss`, where

    weight = plug-in's weight * objective's weight in the route * reduction's factor * importance ratio

The reduction's factor turns that sum into a mean over the samples of all ranks. Since every weight is known before any
backward pass, the gradient does not depend on how the samples are divided among ranks and micro-batches.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from opsd.distributed import World
from opsd.method import Method
from opsd.objectives import Term, call_token_weights, reduction_factors, trainable_objectives, trained_tokens
from opsd.step.forward_passes import Measurements
from opsd.step.prompt_loader import PromptBatch
from opsd.step.samples import StepSamples
from opsd.step.teacher_prompts import Spans
from opsd.types import Group, Target

PluginWeights = dict[str, list[Tensor]]  # by objective, then by `Sample.index`; each tensor is [loss ids]
ReductionFactors = dict[str, dict[int, float]]  # by objective, then by `Sample.index`


def call_weight_plugins(
    terms: Mapping[str, Term], samples: StepSamples, method: Method, world: World, step: int
) -> PluginWeights:
    """Call the objectives' token-weight functions on the step's samples, and return the weights by objective.

    Every rank must call this. Only the main rank runs the functions, once each, so that all ranks get the same weights.
    """
    plugins = {name: term.token_weights for name, term in terms.items() if term.token_weights}
    if not plugins:
        return {}

    def call_plugins() -> PluginWeights:
        method.seed_plugins(step, "weights")
        distinct_plugins = dict.fromkeys(plugins.values())
        weights_by_plugin = {plugin: call_token_weights(plugin, samples.all) for plugin in distinct_plugins}
        return {name: weights_by_plugin[plugin] for name, plugin in plugins.items()}

    return world.run_on_main(call_plugins)


def build_mini_batches(
    batch: PromptBatch,
    groups: Sequence[Group],
    samples: StepSamples,
    terms: Mapping[str, Term],
    plugin_weights: PluginWeights,
    importance: Mapping[int, Tensor],
    measurements: Measurements,
    spans: Spans,
) -> list[list[Group]]:
    """Divide this rank's groups among the step's mini-batches, and give each target its tokens' loss weights.

    A target whose weights are all zero is dropped, but still counts as zero in its objectives' means. Tokens outside a
    teacher's span do not count at all in the means of the objectives that use that teacher.

    Args:
        batch: The step's examples, with their division into mini-batches.
        groups: This rank's groups.
        samples: The samples of all ranks, over which the means are taken.
        terms: The terms of the step's objectives, by name.
        plugin_weights: The weights from the objectives' token-weight functions.
        importance: The importance ratios of the tokens that vLLM sampled, by `Sample.index`.
        measurements: The results of the forward passes before training, which are copied into the targets.
        spans: The teachers' spans, for the samples of all ranks.

    Returns:
        This rank's groups for each mini-batch.
    """
    mini_batches = []
    for example_indices in batch.mini_batches:
        factors = _mini_batch_factors(samples, example_indices, terms, spans, len(batch.mini_batches))
        mini_batch = []
        for group in groups:
            trained_targets = []
            for target in group.targets:
                if target.sample.group not in example_indices:
                    continue
                weights = _token_weights(group, target, terms, plugin_weights, importance, factors)
                if weights:
                    trained_targets.append(_ready_for_training(target, weights, samples, measurements))
            if trained_targets:
                mini_batch.append(group.with_targets(trained_targets))
        mini_batches.append(mini_batch)
    return mini_batches


def _token_weights(
    group: Group,
    target: Target,
    terms: Mapping[str, Term],
    plugin_weights: PluginWeights,
    importance: Mapping[int, Tensor],
    factors: ReductionFactors,
) -> dict[str, Tensor]:
    """Return the loss weight of each of a target's tokens, as [loss ids] in float64 for each objective.

    A weight is the product of the plug-in's weight, the objective's weight in the route, the factor that makes the loss
    a mean, and vLLM's importance ratio. An objective is left out if it would train none of the tokens.
    """
    sample = target.sample
    length = len(sample.ids)

    # The ratio stays 1 for any later turns of an episode that the local student sampled in place of the server.
    importance_ratios = torch.ones(length, dtype=torch.float64)
    if sample.index in importance:
        vllm_ratios = importance[sample.index]
        importance_ratios[: len(vllm_ratios)] = vllm_ratios

    weights = {}
    for name in trainable_objectives(group, target, terms):
        tokens = trained_tokens(terms[name], target.spans, length)
        token_weights = torch.zeros(length, dtype=torch.float64)
        if name in plugin_weights:
            token_weights[tokens] = plugin_weights[name][sample.index][tokens]
        else:
            token_weights[tokens] = 1
        if token_weights.any():
            scale = sample.objectives[name] * factors[name][sample.index]
            weights[name] = token_weights * scale * importance_ratios
    return weights


def _ready_for_training(
    target: Target, weights: dict[str, Tensor], samples: StepSamples, measurements: Measurements
) -> Target:
    """Return a copy of a target that has its loss weights, and its results of the forward passes before training."""
    index = target.sample.index
    return replace(
        target,
        sample=samples.all[index],  # unlike `target.sample`, this one has the logprobs that plug-ins read
        weights=weights,
        old_logprobs=measurements.old_logprobs.get(index),
        student_top_k=measurements.student_top_k.get(index),
        student_logprobs=measurements.alignment_logprobs.get(index),
    )


def _mini_batch_factors(
    samples: StepSamples, example_indices: range, terms: Mapping[str, Term], spans: Spans, mini_batch_count: int
) -> ReductionFactors:
    """Return the factors that turn each objective's sum of token losses over one mini-batch into its mean.

    An objective's mean covers the samples of all ranks that are routed to it, and of those only the tokens that lie
    inside its teachers' spans.
    """
    mini_batch_samples = [sample for sample in samples.all if sample.group in example_indices]
    factors = {}
    for name, term in terms.items():
        token_counts = {}
        for sample in mini_batch_samples:
            tokens = trained_tokens(term, spans.get(sample.index, {}), len(sample.ids))
            token_count = len(sample.ids[tokens])
            if name in sample.objectives and token_count:
                token_counts[sample.index] = token_count
        factors[name] = reduction_factors(term.reduction, token_counts, mini_batch_count)
    return factors
