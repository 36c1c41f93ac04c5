"""The module that an engine trains: one forward from a packed sequence to the loss."""

from torch import Tensor, nn

from opsd.config import LossSettings
from opsd.models import Backbone, Head
from opsd.objectives.chunked_loss import token_loss
from opsd.objectives.targets import Targets
from opsd.objectives.token_stats import TokenStats
from opsd.types import PackedSequence


class LossHead(nn.Module):
    """Owns the student's output weights, because ZeRO-3 makes a weight whole only inside its owner's forward."""

    def __init__(self, head: Head, settings: LossSettings) -> None:
        super().__init__()
        self.weight, self.bias = head.weight, head.bias
        self._head = head
        self.settings = settings

    def forward(
        self, hidden: Tensor, *, targets: Targets, teacher_hidden: Tensor | None, teacher_head: Head | None
    ) -> tuple[Tensor, TokenStats]:
        return token_loss(hidden, self._head, teacher_hidden, teacher_head, targets, self.settings)


class Student(nn.Module):
    """A checkpoint names weights by these attributes, so `network` and `head` cannot be renamed."""

    def __init__(self, backbone: Backbone, settings: LossSettings) -> None:
        super().__init__()
        self.network = backbone
        self.head = LossHead(backbone.head, settings)

    def forward(
        self, *, packed: PackedSequence, targets: Targets, teacher_hidden: Tensor | None, teacher_head: Head | None
    ) -> tuple[Tensor, TokenStats]:
        """Under sequence parallelism, the result covers this rank's `own_tokens` only."""
        own = self.network.sequence_group.own_tokens
        hidden = self.network(packed=packed)[own]
        teacher_hidden = None if teacher_hidden is None else teacher_hidden[own]
        return self.head(hidden, targets=targets[own], teacher_hidden=teacher_hidden, teacher_head=teacher_head)
