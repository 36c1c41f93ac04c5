"""A teacher that follows the student: the live student, or an exponential moving average of it."""

from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from opsd.distributed import universal
from opsd.models import Head


class EMA:
    """Holds only the weights that train. The teacher shares the rest with the student, or has them frozen."""

    def __init__(self, pairs: Mapping[str, tuple[Tensor, Tensor]], rate: float, heads: tuple[Head, Head]) -> None:
        """`pairs` has the student's weight and the teacher's, by name. A rate of 1 gives the live student.

        `heads` has the teacher's head, and the same on the student's device, which is where the loss reads it.
        """
        self._pairs, self._rate, self._heads = pairs, rate, heads
        # In float32, since a small update rounds to nothing in bfloat16. A float32 weight is not copied.
        self.averages = {name: theirs.detach().float() for name, (_, theirs) in pairs.items()} if rate < 1 else {}

    @torch.no_grad()
    def update(self) -> None:
        """The student's parameters must be gathered."""
        for name, (ours, theirs) in self._pairs.items():
            if name in self.averages:
                ours = self.averages[name].lerp_(ours.to(theirs.device, torch.float32), self._rate)
            theirs.copy_(ours)
        self._copy_head()

    @torch.no_grad()
    def restore(self, checkpoint: Path) -> None:
        """The student's parameters must be restored and gathered."""
        for name, (ours, theirs) in self._pairs.items():
            if name in self.averages:
                ours = self.averages[name].copy_(universal.read_teacher(checkpoint, name))
            theirs.copy_(ours)
        self._copy_head()

    def _copy_head(self) -> None:
        for own, copy in zip(*(head.tensors for head in self._heads), strict=True):
            copy.copy_(own)
