"""The stage that runs the forward passes without gradient that must precede training.

A plain distillation step needs none. Five features do:

- plug-ins that read whole samples' logprobs or the student's entropy,
- the check of vLLM's samples against the student,
- the old policy's logprobs, in a step with several updates,
- the student's top-k ids, for a served teacher to score,
- the student's logprobs by which the scores of a served teacher with another vocabulary are split among tokens.

One forward pass of the student over each sample serves all five.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from opsd.config import Config
from opsd.objectives import Term, trainable_objectives
from opsd.plugins import STUDENT
from opsd.step.prompt_loader import PromptBatch
from opsd.step.samples import Logprobs, StepSamples
from opsd.step.student_pass import PassResources, StudentRequest, StudentResult, run_student_pass
from opsd.step.teacher_pass import run_teacher_pass
from opsd.types import Group, Target, targets_of


@dataclass(frozen=True)
class Measurements:
    """The results of the forward passes before training. Each tensor belongs to one sample, keyed by `Sample.index`.

    A dictionary is empty if the step does not need it.

    Attributes:
        plugin_logprobs: [loss ids] for all ranks' samples, under each model whose logprobs plug-ins read, by role.
        sampler_log_ratios: [ids that vLLM sampled] for all ranks' checked samples, the student's logprobs minus vLLM's.
        old_logprobs: [loss ids] for this rank's samples, the student's logprobs before the step's first update.
        student_top_k: [all ids, k] for this rank's samples in the first update, the student's likeliest ids.
        entropy: [loss ids] for all ranks' samples, the student's entropy.
        alignment_logprobs: [loss ids] for this rank's samples, the student's logprobs at temperature 1. A served
            teacher with another vocabulary needs them to split each aligned span's score among its tokens.
    """

    plugin_logprobs: dict[str, Logprobs]
    sampler_log_ratios: Logprobs
    old_logprobs: Logprobs
    student_top_k: dict[int, Tensor]
    entropy: dict[int, Tensor]
    alignment_logprobs: Logprobs


@dataclass(frozen=True)
class _Needs:
    """The results that a step needs before training.

    Starting a forward pass is a collective call, so these must depend on nothing that differs between ranks.
    """

    logprob_roles: list[str]  # the models whose logprobs plug-ins read
    entropy: bool
    old_logprobs: bool
    sampler_check: bool
    student_top_k: bool
    aligned_roles: set[str]  # the served teachers that have another vocabulary

    @property
    def plugins_read_student(self) -> bool:
        """Whether plug-ins read the student's logprobs or entropy, which they can do for any sample."""
        return STUDENT in self.logprob_roles or self.entropy

    @property
    def training_reads_student(self) -> bool:
        """Whether the updates need any result of the student's forward pass for the samples that they train on."""
        return self.old_logprobs or self.student_top_k or bool(self.aligned_roles)


def run_forward_passes(
    resources: PassResources,
    batch: PromptBatch,
    groups: Sequence[Group],
    samples: StepSamples,
    terms: Mapping[str, Term],
    plugin_roles: Collection[str],
    plugins_read_entropy: bool = False,
) -> Measurements:
    """Run the forward passes without gradient whose results must be known before the step's first update.

    Every rank must call this. If the step needs no such results, no model runs.

    Args:
        resources: The models, the engine, the settings, the ranks and the step's timer.
        batch: The step's examples.
        groups: This rank's groups.
        samples: The samples of all ranks.
        terms: The terms of the objectives that train on any sample of this step.
        plugin_roles: The roles of the models whose logprobs the run's plug-ins read.
        plugins_read_entropy: Whether the run's plug-ins read the student's entropy.
    """
    world = resources.world
    needs = _find_needs(resources, samples, terms, plugin_roles, plugins_read_entropy)
    trained_targets = _trainable_targets(groups, terms) if needs.training_reads_student else []
    old_policy_indices = set()
    if needs.old_logprobs:  # a demonstration was not drawn from the old policy, and has no importance ratio
        old_policy_indices = {target.sample.index for target in trained_targets if not target.sample.is_reference}

    student = StudentResult()
    if needs.plugins_read_student or needs.training_reads_student or needs.sampler_check:
        request = _student_request(needs, batch, groups, trained_targets, old_policy_indices, resources.config)
        student = run_student_pass(resources, groups, request, is_interruptible=True)

    plugin_logprobs = {}
    if needs.logprob_roles:
        groups = _with_student_logprobs(groups, student.alignment_logprobs)
    for role in needs.logprob_roles:
        local_logprobs = student.policy_logprobs if role == STUDENT else run_teacher_pass(resources, groups, role)
        plugin_logprobs[role] = world.merge_dp(local_logprobs)

    return Measurements(
        plugin_logprobs=plugin_logprobs,
        sampler_log_ratios=world.merge_dp(student.sampler_log_ratios) if needs.sampler_check else {},
        old_logprobs={index: student.policy_logprobs[index] for index in old_policy_indices},
        student_top_k=student.top_k,
        entropy=world.merge_dp(student.entropy) if needs.entropy else {},
        alignment_logprobs=student.alignment_logprobs,
    )


def refresh_student_top_k(resources: PassResources, groups: list[Group]) -> list[Group]:
    """Recompute the student's top-k ids for a served teacher, since the step's earlier updates have changed them.

    Every rank must call this. The groups are returned unchanged if no served teacher needs those ids.
    """
    if not _needs_student_top_k(resources):
        return groups
    request = StudentRequest(top_k=_sample_indices(targets_of(groups)))
    # Stopping between a step's updates would leave weights that belong to no step.
    top_k = run_student_pass(resources, groups, request, is_interruptible=False).top_k

    refreshed_groups = []
    for group in groups:
        targets = [replace(target, student_top_k=top_k[target.sample.index]) for target in group.targets]
        refreshed_groups.append(group.with_targets(targets))
    return refreshed_groups


def _find_needs(
    resources: PassResources,
    samples: StepSamples,
    terms: Mapping[str, Term],
    plugin_roles: Collection[str],
    plugins_read_entropy: bool,
) -> _Needs:
    """Work out which results a step needs before training, from the settings and the objectives that it routes to."""
    has_plugins = any(term.token_weights or term.is_plugin for term in terms.values())
    logprob_roles = sorted(plugin_roles) if has_plugins else []
    has_several_updates = resources.config.train.updates_per_step > 1

    aligned_roles = set()
    if logprob_roles or any(term.teachers for term in terms.values()):
        aligned_roles = {role for role, teacher in resources.models.served.items() if teacher.bridge.translation}

    return _Needs(
        logprob_roles=logprob_roles,
        entropy=has_plugins and plugins_read_entropy,
        old_logprobs=has_several_updates and any(term.needs_old_logprobs for term in terms.values()),
        sampler_check=any(trajectory.sampler_logprobs for trajectory in samples.trajectories),
        student_top_k=_needs_student_top_k(resources),
        aligned_roles=aligned_roles,
    )


def _needs_student_top_k(resources: PassResources) -> bool:
    """Return whether the loss takes its top-k ids from the student, and a served teacher has to be told them."""
    return bool(resources.models.served) and resources.config.loss.needs_student_top_k


def _student_request(
    needs: _Needs,
    batch: PromptBatch,
    groups: Sequence[Group],
    trained_targets: Sequence[Target],
    old_policy_indices: set[int],
    config: Config,
) -> StudentRequest:
    """Choose the samples of this rank for which the student's forward pass must compute each kind of result.

    Plug-ins can read any sample, whereas training needs results only for `trained_targets`.
    """
    all_indices = _sample_indices(targets_of(groups))

    top_k_indices = set()
    if needs.student_top_k:  # later updates compute theirs in `refresh_student_top_k`
        first_update = batch.mini_batches[0]
        top_k_indices = {target.sample.index for target in trained_targets if target.sample.group in first_update}

    alignment_indices = set()
    for group in groups:
        for target in group.targets:
            if needs.aligned_roles.intersection(group.teachers_of(target)):
                alignment_indices.add(target.sample.index)
    if not needs.logprob_roles:
        alignment_indices &= _sample_indices(trained_targets)

    return StudentRequest(
        policy_logprobs=all_indices if needs.plugins_read_student else old_policy_indices,
        with_entropy=needs.entropy,
        sampler_log_ratios=_sample_indices(_targets_to_compare_with_vllm(groups, config)),
        alignment_logprobs=alignment_indices,
        top_k=top_k_indices,
    )


def _targets_to_compare_with_vllm(groups: Sequence[Group], config: Config) -> list[Target]:
    """Choose the vLLM samples whose logprobs are compared with the student's.

    The first sample of each group is enough to detect wrong weights, but importance ratios need all of them.
    """
    targets = []
    for group in groups:
        vllm_targets = [target for target in group.targets if target.trajectory.sampler_logprobs]
        targets += vllm_targets if config.rollout.importance_cap else vllm_targets[:1]
    return targets


def _with_student_logprobs(groups: Sequence[Group], logprobs: Logprobs) -> list[Group]:
    """Return the groups with each target's `student_logprobs` set from `logprobs`, or to None if it has no entry."""
    updated_groups = []
    for group in groups:
        targets = [replace(target, student_logprobs=logprobs.get(target.sample.index)) for target in group.targets]
        updated_groups.append(group.with_targets(targets))
    return updated_groups


def _trainable_targets(groups: Sequence[Group], terms: Mapping[str, Term]) -> list[Target]:
    """Return the targets to which at least one objective can give a loss."""
    targets = []
    for group in groups:
        targets += [target for target in group.targets if trainable_objectives(group, target, terms)]
    return targets


def _sample_indices(targets: Sequence[Target]) -> set[int]:
    """Return the `Sample.index` of each target."""
    return {target.sample.index for target in targets}
