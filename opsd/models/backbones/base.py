"""The interface that a training step uses for the student and its teachers: hidden states for a packed sequence."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from opsd.distributed import NO_SEQUENCE_PARALLELISM, SequenceGroup
from opsd.models.backbones.frozen_tower import FrozenTower
from opsd.models.families.base import Capabilities, Family
from opsd.models.layers.head import Head
from opsd.types import PackedSequence


class Backbone(nn.Module, ABC):
    """A model up to, but not including, its LM head.

    On either path, a checkpoint names the weights by the submodules `tower`, `projector` and `decoder`.

    Attributes:
        family: The model's family.
        head: The LM head, which the loss and the sampler apply themselves.
        sequence_group: The ranks among which a sequence is divided under sequence parallelism.
        frozen_tower: The vision tower with its cache, if it does not train and the model is on the packed path.
    """

    frozen_tower: FrozenTower | None = None

    def __init__(self, family: Family, head: Head, sequence_group: SequenceGroup) -> None:
        super().__init__()
        self.family = family
        self.head = head
        self.sequence_group = sequence_group
        # These are stored because ZeRO-3 empties the parameters, and may move them.
        self.device: torch.device = head.weight.device
        self.dtype: torch.dtype = head.weight.dtype

    @property
    def capabilities(self) -> Capabilities:
        """The optimizations that this backbone supports, such as packing samples and reusing the prefill."""
        return self.family.capabilities

    @abstractmethod
    def forward(self, *, packed: PackedSequence) -> Tensor:
        """Run the model on a packed sequence, and return the states at its `logits_indices`: [indices, hidden]."""

    @contextmanager
    def without_sequence_parallelism(self) -> Iterator[None]:
        """Temporarily turn off sequence parallelism, so that this rank can run whole sequences without the others."""
        group = self.sequence_group
        self.sequence_group = NO_SEQUENCE_PARALLELISM
        try:
            yield
        finally:
            self.sequence_group = group

    def release_images(self) -> None:
        """Free the device memory of the frozen vision tower's outputs, by moving them to its host cache."""
        if self.frozen_tower is not None:
            self.frozen_tower.release()
