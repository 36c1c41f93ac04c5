"""The teachers' forward passes over an update's micro-batches. Each scores only the samples that it is needed for."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from opsd.alignment import LocalScores
from opsd.plugins import STUDENT, TEACHER, PluginInput, unprepared_input_error
from opsd.teacher.scoring import Teacher, TeacherInput, align_top_k_to_teacher
from opsd.teacher.served import ServedTeacher
from opsd.teacher.spans import masked_to_span
from opsd.types import Group, MicroBatch, Prompt, Target, TopK, Transcript

Teachers = Mapping[str, Teacher | ServedTeacher]  # by role
# Returns the roles of the teachers that should score a target. `TEACHER` stands for the row's primary teacher.
RoleSelector = Callable[[Group, Target], Collection[str]]
Timer = Callable[[], AbstractContextManager[None]]


@dataclass(frozen=True)
class _ScoringJob:
    """The part of a micro-batch that one teacher scores."""

    inputs: list[TeacherInput]
    targets: list[Target]  # one for each completion in `inputs`, in order
    transcripts: list[Transcript]  # those completions


class TeacherOutputs:
    """All teachers' outputs for one micro-batch: a local teacher's last hidden states, or a served one's logprobs.

    Only the tokens that carry loss are kept.
    """

    def __init__(self, teachers: Teachers, batch: MicroBatch, timer: Timer) -> None:
        self._teachers = teachers
        self._batch = batch
        self._timer = timer
        self._outputs: dict[tuple[str, Target], Tensor | TopK] = {}  # by role and target
        self._transcripts: dict[tuple[str, Target], Transcript] = {}

    def add(self, role: str, job: _ScoringJob, output: Tensor | TopK) -> None:
        """Split a teacher's concatenated output for a job by target, and store the rows that carry loss."""
        parts: Sequence[Any] = output.split([len(transcript) for transcript in job.transcripts])
        for target, transcript, part in zip(job.targets, job.transcripts, parts, strict=True):
            self._outputs[role, target] = transcript.at_loss_ids(part)
            self._transcripts[role, target] = transcript

    def has(self, role: str, target: Target) -> bool:
        """Return whether the teacher with this role has already scored a target."""
        return (role, target) in self._outputs

    def of(self, role: str | None, targets: Sequence[Target]) -> LocalScores | TopK:
        """Return a teacher's output for these targets, concatenated in the form that the loss uses.

        The teacher is run on any target that it has not scored yet, since a plug-in may use a teacher for only some
        tokens.

        Raises:
            UserError: If `role` is None because the row has no teacher, or if the teacher has no prompt for a target.
        """
        if role is None:
            raise unprepared_input_error(PluginInput("logits", TEACHER))
        unscored_targets = {target for target in targets if not self.has(role, target)}
        if unscored_targets:
            job = _make_job(self._batch, role, lambda _, target: target in unscored_targets)
            if len(job.targets) < len(unscored_targets):
                raise unprepared_input_error(PluginInput("logits", role))
            with self._timer():
                self.add(role, job, self._teachers[role].score(job.inputs))

        parts = [self._outputs[role, target] for target in targets]
        transcripts = [self._transcripts[role, target] for target in targets]
        teacher = self._teachers[role]
        if isinstance(teacher, ServedTeacher) and teacher.bridge.translation:
            # Aligned spans are split among tokens here, while they are whole. The loss's chunks would cut through them.
            aligned_spans = teacher.score_aligned_spans(parts, transcripts)
            ids, student_logprobs = _student_ids_and_logprobs(role, targets)
            return aligned_spans.split_among_tokens(ids, student_logprobs)
        return teacher.join_scores(parts, transcripts)


def score_batches(
    teachers: Teachers, batches: Sequence[MicroBatch], select_roles: RoleSelector, timer: Timer
) -> Iterator[TeacherOutputs]:
    """Run the teachers on each micro-batch in turn, and yield their outputs.

    A teacher on another device or on a server keeps working on later micro-batches while the caller uses the outputs.

    Args:
        teachers: The teachers, by role.
        batches: The micro-batches.
        select_roles: Chooses the teachers that score each target.
        timer: Creates a context manager that is entered around the teachers' work.
    """

    def is_selected(role: str, group: Group, target: Target) -> bool:
        return any(group.example.resolve_role(selected) == role for selected in select_roles(group, target))

    jobs = {}  # for each role, one job for each micro-batch
    for role in teachers:
        jobs[role] = [_make_job(batch, role, partial(is_selected, role)) for batch in batches]
    output_streams = {}
    for role, teacher in teachers.items():
        output_streams[role] = teacher.score_batches([job.inputs for job in jobs[role]])

    for batch_index, batch in enumerate(batches):
        outputs = TeacherOutputs(teachers, batch, timer)
        with timer():
            for role in teachers:
                output = next(output_streams[role])
                if output is not None:
                    outputs.add(role, jobs[role][batch_index], output)
        yield outputs


def _make_job(batch: MicroBatch, role: str, is_selected: Callable[[Group, Target], bool]) -> _ScoringJob:
    """Collect a teacher's inputs for the selected targets of a micro-batch, skipping any that it has no prompt for.

    A group's targets that have the same prompt share one input, so that the teacher computes that prompt once.
    """
    job = _ScoringJob(inputs=[], targets=[], transcripts=[])
    for group in batch:
        prompts = group.prompts.get(role, {})
        targets_by_prompt: dict[Prompt, list[Target]] = {}
        for target in group.targets:
            index = target.sample.index
            if index in prompts and is_selected(group, target):
                targets_by_prompt.setdefault(prompts[index], []).append(target)

        for prompt, targets in targets_by_prompt.items():
            transcripts = [group.transcript(role, target) for target in targets]
            student_top_k = _student_top_k_for_teacher(group, role, targets)
            job.inputs.append(TeacherInput(prompt, transcripts, student_top_k or None))
            job.targets.extend(targets)
            job.transcripts.extend(transcripts)
    return job


def _student_top_k_for_teacher(group: Group, role: str, targets: Sequence[Target]) -> list[Tensor]:
    """Return the student's top-k ids of each target that has them, with one row for each of the teacher's tokens."""
    top_k = []
    for target in targets:
        if target.student_top_k is None:
            continue
        student_transcript = masked_to_span(group.transcript(STUDENT, target), target.spans.get(role))
        teacher_transcript = group.transcript(role, target)
        top_k.append(align_top_k_to_teacher(target.student_top_k, student_transcript, teacher_transcript))
    return top_k


def _student_ids_and_logprobs(role: str, targets: Sequence[Target]) -> tuple[Tensor, Tensor]:
    """Return the sampled ids that a teacher scores in these targets, and the student's logprobs, both as [tokens]."""
    ids: list[int] = []
    logprobs = []
    for target in targets:
        assert target.student_logprobs is not None
        tokens = target.teacher_span(role)
        ids += target.sample.ids[tokens]
        logprobs.append(target.student_logprobs[tokens])
    return torch.tensor(ids), torch.cat(logprobs)
