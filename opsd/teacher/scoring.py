"""The teacher."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from opsd.batching.packing import pack
from opsd.models.network import Network
from opsd.teacher.moving import MovingAverage
from opsd.types import Group


@dataclass(frozen=True)
class Teacher:
    network: Network
    head: Tensor  # on the student's device, so that hidden states cross devices and logits never do
    moving: MovingAverage | None = None
    own_head: Tensor | None = None  # the weight that `head` was taken from, where that moves

    def follow(self) -> None:
        """Moves towards the student, whose weights must be whole."""
        assert self.moving is not None
        self.moving.follow()
        self._refresh_head()

    def restore(self, averages: Mapping[str, Tensor]) -> None:
        """Goes back to a checkpoint's weights. The student's must be whole, and already restored."""
        assert self.moving is not None
        self.moving.restore(averages)
        self._refresh_head()

    @torch.no_grad()
    def _refresh_head(self) -> None:
        if self.own_head is not None and self.own_head.device != self.head.device:
            self.head.copy_(self.own_head)

    @torch.no_grad()
    def score(self, groups: Sequence[Group]) -> Tensor:
        """[completion tokens, hidden] on the student's device."""
        row = pack([(group.teacher, group.completions) for group in groups])
        return self.network(row=row).to(self.head.device)
