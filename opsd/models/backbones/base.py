"""What a step asks of the student and the teacher alike: the last hidden states for a packed sequence."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from opsd.distributed import ALONE, SequenceGroup
from opsd.models.backbones.frozen_tower import FrozenTower
from opsd.models.families.base import Capabilities, Family
from opsd.models.layers.head import Head
from opsd.types import PackedSequence


class Backbone(nn.Module, ABC):
    """A checkpoint names weights by the submodules `tower`, `projector` and `decoder`, on either path."""

    frozen_tower: FrozenTower | None = None

    def __init__(self, family: Family, head: Head, sequence_group: SequenceGroup) -> None:
        super().__init__()
        self.family = family
        self.head = head
        self.sequence_group = sequence_group
        # Kept here because ZeRO-3 empties the parameters, and may move them.
        self.device: torch.device = head.weight.device
        self.dtype: torch.dtype = head.weight.dtype

    @property
    def capabilities(self) -> Capabilities:
        return self.family.capabilities

    @abstractmethod
    def forward(self, *, packed: PackedSequence) -> Tensor:
        """Return the hidden states at `packed.logits_indices`."""

    @contextmanager
    def undivided(self) -> Iterator[None]:
        """Let this rank read whole sequences by itself, while the others of its sequence group do nothing."""
        group = self.sequence_group
        self.sequence_group = ALONE
        try:
            yield
        finally:
            self.sequence_group = group

    def release_images(self) -> None:
        if self.frozen_tower is not None:
            self.frozen_tower.release()
