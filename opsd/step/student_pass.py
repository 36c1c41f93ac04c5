"""The student's forward pass without gradient, which computes logprobs, entropy and top-k ids before training."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from opsd.batching import micro_batches_needed, pack, plan_micro_batches
from opsd.config import Config
from opsd.distributed import Engine, World
from opsd.objectives import likeliest_ids, logprobs_and_entropy, loss_ids, policy_temperature, token_logprobs
from opsd.step.loaded_models import Models
from opsd.step.meter import StepMeter
from opsd.step.samples import Logprobs
from opsd.types import Group, MicroBatch, Target, filter_targets, targets_of


@dataclass(frozen=True)
class PassResources:
    """The objects that a forward pass without gradient needs, whether it is the student's or a teacher's."""

    models: Models
    engine: Engine
    config: Config
    world: World
    meter: StepMeter


@dataclass(frozen=True)
class StudentRequest:
    """The samples for which to compute each field of `StudentResult`, by `Sample.index`."""

    policy_logprobs: Collection[int] = ()
    with_entropy: bool = False  # whether the samples of `policy_logprobs` also get their entropy
    sampler_log_ratios: Collection[int] = ()
    alignment_logprobs: Collection[int] = ()
    top_k: Collection[int] = ()

    def includes(self, target: Target) -> bool:
        """Return whether any result is requested for this target."""
        index_sets = (self.policy_logprobs, self.sampler_log_ratios, self.alignment_logprobs, self.top_k)
        return any(target.sample.index in indices for indices in index_sets)


@dataclass(frozen=True)
class StudentResult:
    """The results of the student's forward pass, as CPU tensors by `Sample.index`.

    Attributes:
        policy_logprobs: [loss ids], at the temperature that the sample was drawn at.
        entropy: [loss ids], at that same temperature.
        sampler_log_ratios: [ids that vLLM sampled], the student's logprobs minus vLLM's, both at temperature 1.
        alignment_logprobs: [loss ids], at temperature 1, for a served teacher that has another vocabulary.
        top_k: [all ids, k], the student's likeliest ids.
    """

    policy_logprobs: Logprobs = field(default_factory=dict)
    entropy: dict[int, Tensor] = field(default_factory=dict)
    sampler_log_ratios: Logprobs = field(default_factory=dict)
    alignment_logprobs: Logprobs = field(default_factory=dict)
    top_k: dict[int, Tensor] = field(default_factory=dict)


@torch.no_grad()
def run_student_pass(
    resources: PassResources, groups: Sequence[Group], request: StudentRequest, is_interruptible: bool
) -> StudentResult:
    """Run the student without gradient on the samples in `request`, and return the requested results.

    Every rank must call this, even with an empty request. Within the call, ranks may run different numbers of
    micro-batches.

    Args:
        resources: The models, the engine, the settings, the ranks and the step's timer.
        groups: This rank's groups.
        request: The samples for which to compute each kind of result.
        is_interruptible: Whether a request to stop the run may cut the forward passes short.
    """
    models = resources.models
    error_guard = resources.world.sampling if is_interruptible else resources.world.sync_errors
    result = StudentResult()
    with (
        resources.meter.phase("student"),
        models.student_outside_lockstep(resources.engine, gathered=False),
        error_guard(),
    ):
        requested_groups = filter_targets(groups, request.includes)
        for micro_batch in fewest_micro_batches(requested_groups, resources.config):
            if micro_batch:
                hidden = student_hidden_states(models, micro_batch)
                _add_results(resources, hidden, request, result)
                del hidden  # before the next forward pass
    return result


def student_hidden_states(models: Models, micro_batch: MicroBatch) -> dict[Target, Tensor]:
    """Run the student on a micro-batch, and return each target's last hidden states as [all ids, hidden].

    The caller must be inside `Models.student_outside_lockstep`.
    """
    packed = pack([(group.student, group.completions) for group in micro_batch])
    hidden = models.student.network(packed=packed)  # [all targets' ids, hidden]
    targets = targets_of(micro_batch)
    lengths = [len(target.trajectory.ids) for target in targets]
    return dict(zip(targets, hidden.split(lengths), strict=True))


def _add_results(
    resources: PassResources, hidden: Mapping[Target, Tensor], request: StudentRequest, result: StudentResult
) -> None:
    """Compute the requested results from one micro-batch's hidden states, and add them to `result`."""

    def select(indices: Collection[int]) -> dict[Target, Tensor]:
        return {target: states for target, states in hidden.items() if target.sample.index in indices}

    if selected := select(request.policy_logprobs):
        logprobs, entropy = _policy_logprobs(resources, selected, request.with_entropy)
        result.policy_logprobs.update(logprobs)
        result.entropy.update(entropy)
    if selected := select(request.sampler_log_ratios):
        result.sampler_log_ratios.update(_sampler_log_ratios(resources, selected))
    if selected := select(request.alignment_logprobs):
        result.alignment_logprobs.update(_logprobs_at_temperature_one(resources, selected, resources.models.width))
    if selected := select(request.top_k):
        result.top_k.update(_top_k_ids(resources, selected))


def _policy_logprobs(
    resources: PassResources, hidden: Mapping[Target, Tensor], with_entropy: bool
) -> tuple[Logprobs, dict[int, Tensor]]:
    """Return each target's logprobs at its sampling temperature, and also its entropy if `with_entropy` is set."""
    head = resources.models.student.network.head
    width = resources.models.width
    chunk_size = resources.config.loss.chunk_size
    targets = list(hidden)
    states = _hidden_at_loss_ids(hidden)
    ids = loss_ids(targets)
    temperatures = sampling_temperatures(targets, resources.config)
    if with_entropy:
        logprobs, entropy = logprobs_and_entropy(states, head, ids, temperatures, width, chunk_size)
        return split_by_sample(targets, logprobs), split_by_sample(targets, entropy)
    logprobs = token_logprobs(states, head, ids, temperatures, width, chunk_size)
    return split_by_sample(targets, logprobs), {}


def _sampler_log_ratios(resources: PassResources, hidden: Mapping[Target, Tensor]) -> Logprobs:
    """Return the student's logprobs minus vLLM's, in float64, for the tokens of each target that vLLM sampled."""
    # vLLM reports logprobs over the whole LM head, and at a temperature of 1.
    full_width = len(resources.models.student.network.head.weight)
    student_logprobs = _logprobs_at_temperature_one(resources, hidden, full_width)
    log_ratios = {}
    for target in hidden:
        index = target.sample.index
        sampler_logprobs = torch.tensor(target.trajectory.sampler_logprobs)
        # vLLM may have sampled only the first turns of an episode.
        log_ratios[index] = student_logprobs[index][: len(sampler_logprobs)].double() - sampler_logprobs
    return log_ratios


def _logprobs_at_temperature_one(resources: PassResources, hidden: Mapping[Target, Tensor], width: int) -> Logprobs:
    """Return the student's logprobs of each target's sampled ids, normalized over the first `width` logits."""
    head = resources.models.student.network.head
    targets = list(hidden)
    ids = loss_ids(targets)
    temperatures = torch.ones(len(ids))
    states = _hidden_at_loss_ids(hidden)
    logprobs = token_logprobs(states, head, ids, temperatures, width, resources.config.loss.chunk_size)
    return split_by_sample(targets, logprobs)


def _top_k_ids(resources: PassResources, hidden: Mapping[Target, Tensor]) -> dict[int, Tensor]:
    """Return the student's `loss.top_k` likeliest ids at every token of each target, as [all ids, k]."""
    settings = resources.config.loss
    assert settings.top_k
    head = resources.models.student.network.head
    states = torch.cat(list(hidden.values()))
    top_ids = likeliest_ids(states, head, settings.top_k, resources.models.width, settings.chunk_size)
    sample_indices = [target.sample.index for target in hidden]
    lengths = [len(target.trajectory.ids) for target in hidden]
    return dict(zip(sample_indices, top_ids.split(lengths), strict=True))


def _hidden_at_loss_ids(hidden: Mapping[Target, Tensor]) -> Tensor:
    """Concatenate the targets' hidden states at the tokens that carry loss, as [loss ids, hidden]."""
    return torch.cat([target.trajectory.without_images.at_loss_ids(states) for target, states in hidden.items()])


def fewest_micro_batches(groups: Sequence[Group], config: Config) -> list[MicroBatch]:
    """Divide this rank's groups into as few micro-batches as the settings allow."""
    count = micro_batches_needed(groups, config.train)
    return plan_micro_batches(groups, config.train, count)


def sampling_temperatures(targets: Sequence[Target], config: Config) -> Tensor:
    """Return the temperature at which each of the targets' tokens was sampled, as [loss ids]."""
    parts = []
    for target in targets:
        temperature = policy_temperature(target.sample, config)
        parts.append(torch.full([len(target.sample.ids)], temperature))
    return torch.cat(parts)


def split_by_sample(targets: Sequence[Target], values: Tensor) -> Logprobs:
    """Split the targets' concatenated [loss ids] values into one tensor for each `Sample.index`."""
    parts = values.split([len(target.sample.ids) for target in targets])
    # The parts are copied, because pickling a view for another rank would include the whole of `values`.
    return {target.sample.index: part.clone() for target, part in zip(targets, parts, strict=True)}
