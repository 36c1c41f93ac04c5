"""The output of a local teacher's forward pass, from which the loss computes the teacher's logits."""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from opsd.alignment.bridges import SAME_IDS, Bridge
from opsd.models import Head
from opsd.types import Alignment


@dataclass(frozen=True, eq=False)
class LocalScores:
    """A local teacher's last hidden states for some of the student's tokens, with the LM head that they go into."""

    rows: Tensor  # [teacher tokens, hidden]
    head: Head
    bridge: Bridge = SAME_IDS
    alignment: Alignment | None = None  # None if the teacher's tokens match the student's one to one

    def __getitem__(self, tokens: slice) -> Self:
        """Select a slice of the student's tokens. With an alignment, all rows stay and only the alignment is sliced."""
        if self.alignment is None:
            return replace(self, rows=self.rows[tokens])
        return replace(self, alignment=self.alignment[tokens])

    @property
    def hidden(self) -> Tensor:
        """[student tokens, hidden], the state that predicts the teacher's token in which each student token begins."""
        if self.alignment is None:
            return self.rows
        row_indices = torch.from_numpy(self.alignment.rows).to(self.rows.device, non_blocking=True)
        return self.rows[row_indices]

    @property
    def stop_class(self) -> tuple[int, ...]:
        """The student's ids that the loss counts as one stop token under this teacher."""
        return self.bridge.stop_class
