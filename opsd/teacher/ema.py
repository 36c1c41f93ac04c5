"""A teacher that follows the student: a copy that is renewed, or an exponential moving average."""

from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from opsd.config import TeacherSettings
from opsd.distributed import universal
from opsd.models import Head


class EMA:
    """Holds only the weights that train. The teacher shares the rest with the student, or has them frozen."""

    def __init__(
        self, pairs: Mapping[str, tuple[Tensor, Tensor]], settings: TeacherSettings, heads: tuple[Head, Head], role: str
    ) -> None:
        """`pairs` has the student's weight and the teacher's, by name. Checkpoints keep them under `role`.

        `heads` has the teacher's head, and the same on the student's device, which is where the loss reads it.
        """
        assert settings.update_rate
        self._pairs, self._rate, self._every, self._heads = pairs, settings.update_rate, settings.update_every, heads
        self.role = role
        # What a checkpoint keeps. A teacher that equals the student after every step needs nothing.
        self.averages = {
            name: theirs.detach() for name, (_, theirs) in pairs.items() if self._rate < 1 or self._every > 1
        }
        if self._rate < 1:  # in float32, since a small update rounds to nothing in bfloat16
            self.averages = {name: each.float() for name, each in self.averages.items()}

    def is_due(self, step: int) -> bool:
        return step % self._every == 0

    @torch.no_grad()
    def update(self) -> None:
        """The student's parameters must be gathered."""
        for name, (ours, theirs) in self._pairs.items():
            if self._rate < 1:
                ours = self.averages[name].lerp_(ours.to(theirs.device, torch.float32), self._rate)
            theirs.copy_(ours)
        self._copy_head()

    @torch.no_grad()
    def restore(self, checkpoint: Path) -> None:
        """The student's parameters must be restored and gathered."""
        for name, (ours, theirs) in self._pairs.items():
            if name in self.averages:
                ours = self.averages[name].copy_(universal.read_teacher(checkpoint, self.role, name))
            theirs.copy_(ours)
        self._copy_head()

    def _copy_head(self) -> None:
        for own, copy in zip(*(head.tensors for head in self._heads), strict=True):
            copy.copy_(own)
