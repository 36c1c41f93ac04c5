"""The frozen teacher."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from opsd.batching.packing import pack
from opsd.models.network import Network
from opsd.types import Group


@dataclass(frozen=True)
class Teacher:
    network: Network
    head: Tensor  # on the student's device, so that hidden states cross devices and logits never do

    @torch.no_grad()
    def score(self, groups: Sequence[Group]) -> Tensor:
        """[completion tokens, hidden] on the student's device; one row of zeros for a filler micro-batch."""
        if not groups:
            return self.head.new_zeros(1, self.head.shape[1])
        row = pack([(group.teacher, group.completions) for group in groups])
        return self.network(row=row).to(self.head.device)
