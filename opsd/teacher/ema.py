"""A teacher that follows the student: a copy that is renewed, or an exponential moving average."""

from collections.abc import Callable, Mapping
from pathlib import Path

import torch
from torch import Tensor

from opsd.config import TeacherSettings
from opsd.distributed import WeightStore, universal
from opsd.models import Head


class EMA:
    """Holds only the weights that train, and of a sharded teacher only this rank's part. Every rank makes each call."""

    def __init__(
        self,
        pairs: Mapping[str, tuple[Tensor, Tensor]],
        settings: TeacherSettings,
        heads: tuple[Head, Head],
        role: str,
        store: WeightStore,
        students: Callable[[Tensor], Tensor],
    ) -> None:
        """`pairs` has the student's weight and the teacher's, by name. Checkpoints keep them under `role`.

        `heads` has the teacher's head, and the same on the student's device, which is where the loss reads it.
        `store` holds the teacher's weights, and `students` gives the values of one of the student's.
        """
        assert settings.update_rate
        self._pairs, self._rate, self._every, self._heads = pairs, settings.update_rate, settings.update_every, heads
        self.role, self._store, self._students = role, store, students
        # A teacher that equals the student after every step needs nothing of a checkpoint.
        self.is_saved = self._rate < 1 or self._every > 1
        self._averages = {name: store.part(theirs) for name, (_, theirs) in pairs.items()}
        if self._rate < 1:  # in float32, since a small update rounds to nothing in bfloat16
            self._averages = {name: each.float() for name, each in self._averages.items()}

    def is_due(self, step: int) -> bool:
        return step % self._every == 0

    def average(self, name: str) -> Tensor:
        """Whole, so that a checkpoint opens on any number of ranks."""
        return self._store.assembled(self._pairs[name][1], self._averages[name])

    def update(self) -> None:
        self._move(lambda name: self._students(self._pairs[name][0]), self._rate)

    def restore(self, checkpoint: Path) -> None:
        """The student must be restored first."""
        if self.is_saved:
            self._move(lambda name: universal.read_teacher(checkpoint, self.role, name), 1)
        else:
            self.update()

    @torch.no_grad()
    def _move(self, towards: Callable[[str], Tensor], rate: float) -> None:
        for name, (_, theirs) in self._pairs.items():
            average = self._averages[name]
            target = self._store.part_of(theirs, towards(name)).to(average)
            self._store.part(theirs).copy_(average.lerp_(target, rate) if rate < 1 else average.copy_(target))
        for own, copy in zip(*(head.tensors for head in self._heads), strict=True):
            copy.copy_(own)
