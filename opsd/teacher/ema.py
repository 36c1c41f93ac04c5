"""The updates of a teacher that follows the student, as a periodic copy or as an exponential moving average."""

from collections.abc import Callable, Mapping
from pathlib import Path

import torch
from torch import Tensor

from opsd.config import TeacherSettings
from opsd.distributed import WeightStore, universal
from opsd.models import Head


class EMA:
    """An updater that applies `teacher += rate * (student - teacher)` every `update_every` steps.

    A `live` teacher has a rate of 1. Only the weights that train are tracked, and for a sharded teacher only this
    rank's shard of them. Every rank must call the same methods.

    Attributes:
        role: The role under which checkpoints store this teacher.
        is_saved: Whether checkpoints store it. They do not if it equals the student after every step.
    """

    def __init__(
        self,
        pairs: Mapping[str, tuple[Tensor, Tensor]],
        settings: TeacherSettings,
        heads: tuple[Head, Head],
        role: str,
        store: WeightStore,
        gather_student_weight: Callable[[Tensor], Tensor],
    ) -> None:
        """Start the averages at the teacher's current weights.

        Args:
            pairs: Each trained weight of the student with the teacher's corresponding weight, by name.
            settings: The teacher's settings.
            heads: The teacher's LM head, and its copy on the student's device, which the loss uses.
            role: The role under which checkpoints store this teacher.
            store: The store that has the teacher's weights.
            gather_student_weight: Returns the whole value of one of the student's weights, which may be sharded.
        """
        assert settings.update_rate
        self.role = role
        self._pairs = pairs
        self._rate = settings.update_rate
        self._interval = settings.update_every
        self._head, self._head_for_loss = heads
        self._store = store
        self._gather_student_weight = gather_student_weight
        self.is_saved = self._rate < 1 or self._interval > 1

        self._averages: dict[str, Tensor] = {}
        for name, (_, teacher_weight) in pairs.items():
            shard = store.part(teacher_weight)
            # A true average is kept in float32, since a small update would round to nothing in bfloat16.
            self._averages[name] = shard.float() if self._rate < 1 else shard

    def is_due(self, step: int) -> bool:
        """Return whether the teacher is to be updated after this step."""
        return step % self._interval == 0

    def average(self, name: str) -> Tensor:
        """Return one weight's average, gathered whole, so that a checkpoint of it loads on any number of ranks."""
        _, teacher_weight = self._pairs[name]
        return self._store.assembled(teacher_weight, self._averages[name])

    def update(self) -> None:
        """Move the teacher's weights towards the student's current weights, by the update rate."""

        def student_value(name: str) -> Tensor:
            student_weight, _ = self._pairs[name]
            return self._gather_student_weight(student_weight)

        self._move_towards(student_value, self._rate)

    def restore(self, checkpoint: Path) -> None:
        """Load the teacher from a checkpoint, or copy the student if checkpoints do not store this teacher.

        The student must have been restored first.
        """
        if self.is_saved:
            self._move_towards(lambda name: universal.read_teacher(checkpoint, self.role, name), rate=1)
        else:
            self.update()

    @torch.no_grad()
    def _move_towards(self, target_value: Callable[[str], Tensor], rate: float) -> None:
        """Move each average by `rate` towards `target_value(name)`, and write it to the teacher's weight."""
        for name, (_, teacher_weight) in self._pairs.items():
            average = self._averages[name]
            target = self._store.part_of(teacher_weight, target_value(name)).to(average)
            if rate < 1:
                average.lerp_(target, rate)
            else:
                average.copy_(target)
            self._store.part(teacher_weight).copy_(average)

        for source, destination in zip(self._head.tensors, self._head_for_loss.tensors, strict=True):
            destination.copy_(source)
