"""The teachers' passes over a step's micro-batches. Each reads only the completions that something needs it for."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from opsd.alignment import LocalScores
from opsd.plugins import STUDENT, TEACHER, Reading, not_prepared
from opsd.teacher.scoring import Teacher, TeacherInput, at_teachers_ids
from opsd.teacher.served import ServedTeacher
from opsd.teacher.spans import masked_to_span
from opsd.types import Group, MicroBatch, Prompt, Target, TopK, Transcript

Teachers = Mapping[str, Teacher | ServedTeacher]
WantedRoles = Callable[[Group, Target], Collection[str]]  # that score a completion. TEACHER stands for its row's own.
Timer = Callable[[], AbstractContextManager[None]]


@dataclass(frozen=True)
class _Work:
    """What one teacher reads of a micro-batch."""

    inputs: list[TeacherInput]
    targets: list[Target]  # in the order of the inputs' completions
    transcripts: list[Transcript]  # those completions


class TeacherStates:
    """The teachers' last hidden states for one micro-batch, or a served one's log-probabilities.

    Only the tokens that carry loss are kept.
    """

    def __init__(self, teachers: Teachers, batch: MicroBatch, timer: Timer) -> None:
        self._teachers = teachers
        self._batch = batch
        self._timer = timer
        self._states: dict[tuple[str, Target], Tensor | TopK] = {}
        self._transcripts: dict[tuple[str, Target], Transcript] = {}

    def add(self, role: str, work: _Work, states: Tensor | TopK) -> None:
        """Keep a teacher's output, which has the work's tokens end to end."""
        parts: Sequence[Any] = states.split([len(transcript) for transcript in work.transcripts])
        for target, transcript, part in zip(work.targets, work.transcripts, parts, strict=True):
            self._states[role, target] = transcript.at_loss_ids(part)
            self._transcripts[role, target] = transcript

    def has(self, role: str, target: Target) -> bool:
        return (role, target) in self._states

    def of(self, role: str | None, targets: Sequence[Target]) -> LocalScores | TopK:
        """Return a teacher's output for these completions.

        A pass that was not run ahead is run now, since a plug-in may read a teacher for some tokens only.
        """
        if role is None:
            raise not_prepared(Reading("logits", TEACHER))
        if missing := {target for target in targets if not self.has(role, target)}:
            work = _work_of(self._batch, role, lambda _, target: target in missing)
            if len(work.targets) < len(missing):
                raise not_prepared(Reading("logits", role))
            with self._timer():
                self.add(role, work, self._teachers[role].score(work.inputs))
        parts = [self._states[role, target] for target in targets]
        transcripts = [self._transcripts[role, target] for target in targets]
        teacher = self._teachers[role]
        if isinstance(teacher, ServedTeacher) and teacher.bridge.translation:
            # Aligned spans are shared out here, while they are whole. The loss's chunks and ranks cut through them.
            return teacher.spans_of(parts, transcripts).shared_among(*_sampled_tokens(role, targets))
        return teacher.scores_of(parts, transcripts)


def _sampled_tokens(role: str, targets: Sequence[Target]) -> tuple[Tensor, Tensor]:
    """Return the student's ids that a teacher reads of these completions, and the student's log-probabilities."""
    ids: list[int] = []
    logprobs = []
    for target in targets:
        assert target.student_logprobs is not None
        tokens = target.teacher_span(role)
        ids += target.sample.ids[tokens]
        logprobs.append(target.student_logprobs[tokens])
    return torch.tensor(ids), torch.cat(logprobs)


def score_each(
    teachers: Teachers, batches: Sequence[MicroBatch], wanted_roles: WantedRoles, timer: Timer
) -> Iterator[TeacherStates]:
    """Yield the teachers' states for each micro-batch in turn. `timer` is entered around their work."""

    def work_by_batch(role: str) -> list[_Work]:
        def is_wanted(group: Group, target: Target) -> bool:
            return any(group.example.resolve_role(wanted) == role for wanted in wanted_roles(group, target))

        return [_work_of(batch, role, is_wanted) for batch in batches]

    works = {role: work_by_batch(role) for role in teachers}
    passes = {role: teacher.score_each([work.inputs for work in works[role]]) for role, teacher in teachers.items()}
    for number, batch in enumerate(batches):
        states = TeacherStates(teachers, batch, timer)
        with timer():
            for role in teachers:
                if (output := next(passes[role])) is not None:
                    states.add(role, works[role][number], output)
        yield states


def _work_of(batch: MicroBatch, role: str, is_wanted: Callable[[Group, Target], bool]) -> _Work:
    """Collect the wanted completions that this teacher has a prompt for. Those of one prompt share an input."""
    work = _Work([], [], [])
    for group in batch:
        prompts = group.prompts.get(role, {})
        targets_by_prompt: dict[Prompt, list[Target]] = {}
        for target in group.targets:
            if target.sample.index in prompts and is_wanted(group, target):
                targets_by_prompt.setdefault(prompts[target.sample.index], []).append(target)
        for prompt, targets in targets_by_prompt.items():
            transcripts = [group.transcript(role, target) for target in targets]
            student_top_k = [
                at_teachers_ids(target.student_top_k, _students_side(group, target, role), transcript)
                for target, transcript in zip(targets, transcripts, strict=True)
                if target.student_top_k is not None
            ]
            work.inputs.append(TeacherInput(prompt, transcripts, student_top_k or None))
            work.targets.extend(targets)
            work.transcripts.extend(transcripts)
    return work


def _students_side(group: Group, target: Target, role: str) -> Transcript:
    """Return the student's transcript, in which the ids that this teacher scores are marked."""
    return masked_to_span(group.transcript(STUDENT, target), target.spans.get(role))
