"""A teacher's forward pass before training, for the plug-ins that read its logprobs of whole samples."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial

import torch

from opsd.objectives import TeacherOutput, loss_ids, teacher_logprobs, token_logprobs
from opsd.step.samples import Logprobs
from opsd.step.student_pass import (
    PassResources,
    StudentRequest,
    fewest_micro_batches,
    run_student_pass,
    sampling_temperatures,
    split_by_sample,
    student_hidden_states,
)
from opsd.teacher import score_batches
from opsd.types import Group, MicroBatch, Target, TopK, filter_targets, targets_of


@torch.no_grad()
def run_teacher_pass(resources: PassResources, groups: Sequence[Group], role: str) -> Logprobs:
    """Return a teacher's logprobs of the sampled ids, for each of this rank's samples that it has a prompt for.

    Every rank must call this. The logprobs come from the same target distribution that the loss uses.

    Args:
        resources: The models, the engine, the settings, the ranks and the step's timer.
        groups: This rank's groups.
        role: The teacher's role. `TEACHER` stands for each row's primary teacher, which can differ between rows.
    """
    models = resources.models
    teachers = models.all_teachers
    # The target of a teacher with other ids or with merged stop tokens depends on the student's logits too.
    needs_student = any(not bridge.is_direct for bridge in models.bridges.values())
    student_context = (
        models.student_outside_lockstep(resources.engine, gathered=False) if needs_student else nullcontext()
    )
    teacher_phase = partial(resources.meter.phase, "teacher")
    micro_batches = fewest_micro_batches(groups, resources.config)
    all_outputs = score_batches(teachers, micro_batches, lambda _group, _target: [role], teacher_phase)

    logprobs: Logprobs = {}
    with teacher_phase(), student_context, resources.world.sampling():
        for micro_batch, outputs in zip(micro_batches, all_outputs, strict=True):
            for teacher_role, teacher in teachers.items():
                scored_groups = filter_targets(micro_batch, partial(outputs.has, teacher_role))
                if not scored_groups:
                    continue
                output = outputs.of(teacher_role, targets_of(scored_groups))
                if teacher.bridge.is_direct:
                    logprobs |= _direct_logprobs(resources, scored_groups, teacher_role, output)
                else:
                    logprobs |= _bridged_logprobs(resources, scored_groups, teacher_role, output)
    return _fill_outside_spans(resources, groups, role, logprobs)


def _direct_logprobs(resources: PassResources, micro_batch: MicroBatch, role: str, output: TeacherOutput) -> Logprobs:
    """Return the logprobs of the sampled ids from the output of a teacher that shares the student's ids and stops."""
    targets = _cut_to_teacher_span(role, targets_of(micro_batch))
    if isinstance(output, TopK):
        return split_by_sample(targets, output.logprobs[:, 0])  # the first column is the sampled id's
    temperatures = sampling_temperatures(targets, resources.config)
    chunk_size = resources.config.loss.chunk_size
    ids = loss_ids(targets)
    logprobs = token_logprobs(output.hidden, output.head, ids, temperatures, resources.models.width, chunk_size)
    return split_by_sample(targets, logprobs)


def _bridged_logprobs(resources: PassResources, micro_batch: MicroBatch, role: str, output: TeacherOutput) -> Logprobs:
    """Return the logprobs of the sampled ids under a teacher that has other token ids or other stop tokens.

    Mapping such a teacher's distribution to the student's vocabulary needs the student's logits, so this runs the
    student too.
    """
    models = resources.models
    hidden_parts = []
    for target, hidden in student_hidden_states(models, micro_batch).items():
        loss_hidden = target.trajectory.without_images.at_loss_ids(hidden)
        hidden_parts.append(loss_hidden[target.teacher_span(role)])
    del hidden, loss_hidden  # an episode's observations need not stay in memory
    student_hidden = torch.cat(hidden_parts)  # [scored tokens, hidden]

    student_head = models.student.network.head
    targets = _cut_to_teacher_span(role, targets_of(micro_batch))
    temperatures = sampling_temperatures(targets, resources.config)
    chunk_size = resources.config.loss.chunk_size
    ids = loss_ids(targets)
    logprobs = teacher_logprobs(student_hidden, student_head, output, ids, temperatures, models.width, chunk_size)
    return split_by_sample(targets, logprobs)


def _fill_outside_spans(resources: PassResources, groups: Sequence[Group], role: str, logprobs: Logprobs) -> Logprobs:
    """Extend the logprobs of a teacher that scored only a span of each sample to the whole sample.

    The tokens outside the span get the student's logprobs, so that teacher and student do not differ there. Every rank
    must call this.
    """
    if not any(settings.span for settings in resources.config.all_teachers.values()):
        return logprobs
    spans = {}
    for target in targets_of(groups):
        if target.sample.index in logprobs and role in target.spans:
            spans[target.sample.index] = target.spans[role]

    request = StudentRequest(policy_logprobs=spans.keys())
    filled_logprobs = run_student_pass(resources, groups, request, is_interruptible=True).policy_logprobs
    for index, span in spans.items():
        filled_logprobs[index][span] = logprobs[index]
    return logprobs | filled_logprobs


def _cut_to_teacher_span(role: str, targets: Sequence[Target]) -> list[Target]:
    """Return copies of the targets whose `sample.ids` are only the ids that the teacher with this role scores."""
    cut_targets = []
    for target in targets:
        span_ids = target.sample.ids[target.teacher_span(role)]
        cut_sample = replace(target.sample, ids=span_ids)
        cut_targets.append(replace(target, sample=cut_sample))
    return cut_targets
