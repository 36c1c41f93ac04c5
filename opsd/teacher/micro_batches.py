"""The teachers' passes over a step's micro-batches. Each reads only the completions that something needs it for."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace

from torch import Tensor

from opsd.models import Head
from opsd.plugins import TEACHER, Reading, not_prepared
from opsd.teacher.scoring import Teacher
from opsd.teacher.served import ServedTeacher
from opsd.types import Group, MicroBatch, Prompt, Target, TopK

Teachers = Mapping[str, Teacher | ServedTeacher]
Wanted = Callable[[Target], Collection[str]]  # the roles that score a completion. TEACHER stands for its row's own.


class TeacherStates:
    """The teachers' last hidden states for one micro-batch, or a served one's log-probabilities."""

    def __init__(
        self, teachers: Teachers, batch: MicroBatch, timed: Callable[[], AbstractContextManager[None]]
    ) -> None:
        self._teachers, self._batch, self._timed = teachers, batch, timed
        self._hidden: dict[tuple[str, Target], Tensor | TopK] = {}

    def add(self, role: str, groups: Sequence[Group], hidden: Tensor | TopK) -> None:
        targets = [target for group in groups for target in group.targets]
        for target, own in zip(targets, hidden.split([len(each.sample.ids) for each in targets]), strict=True):
            self._hidden[role, target] = own

    def has(self, role: str, target: Target) -> bool:
        return (role, target) in self._hidden

    def of(self, role: str | None, targets: Sequence[Target]) -> tuple[Tensor, Head] | TopK:
        """A pass that was not run ahead is run now: a plug-in may read a teacher for some tokens only."""
        if role is None or any(role not in target.teachers for target in targets):
            raise not_prepared(Reading("logits", role or TEACHER))
        if late := {target for target in targets if not self.has(role, target)}:
            with self._timed():
                groups = _behind_prompts(self._batch, role, lambda _, target: target in late)
                self.add(role, groups, self._teachers[role].score(groups))
        return self._teachers[role].joined([self._hidden[role, target] for target in targets])


def score_each(
    teachers: Teachers,
    batches: Sequence[MicroBatch],
    wanted: Wanted,
    timed: Callable[[], AbstractContextManager[None]],
) -> Iterator[TeacherStates]:
    """`timed` is entered around the teachers' work."""

    def work_of(role: str) -> list[list[Group]]:
        def is_wanted(group: Group, target: Target) -> bool:
            return role in {group.example.role_for(each) for each in wanted(target)}

        return [_behind_prompts(batch, role, is_wanted) for batch in batches]

    work = {role: work_of(role) for role in teachers}
    passes = {role: teacher.score_each(work[role]) for role, teacher in teachers.items()}
    for number, batch in enumerate(batches):
        states = TeacherStates(teachers, batch, timed)
        with timed():
            for role in teachers:
                if (hidden := next(passes[role])) is not None:
                    states.add(role, work[role][number], hidden)
        yield states


def _behind_prompts(batch: MicroBatch, role: str, is_wanted: Callable[[Group, Target], bool]) -> list[Group]:
    """Groups whose `teacher` is this one's prompt. Completions that follow the same prompt still share it."""
    groups = []
    for group in batch:
        by_prompt: dict[Prompt, list[Target]] = {}
        for target in group.targets:
            if role in target.teachers and is_wanted(group, target):
                by_prompt.setdefault(target.teachers[role], []).append(target)
        groups += [replace(group, teacher=prompt).with_targets(targets) for prompt, targets in by_prompt.items()]
    return groups
