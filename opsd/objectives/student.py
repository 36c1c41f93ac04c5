"""The module that an engine trains: one forward from a packed row to the loss."""

from torch import Tensor, nn

from opsd.config.methods import LossSettings
from opsd.models.network import Network, PromptPass
from opsd.objectives.chunked_loss import token_loss
from opsd.objectives.targets import Targets
from opsd.types import PackedRow


class LossHead(nn.Module):
    """Owns the student's output weight, because ZeRO-3 makes a weight whole only inside its owner's forward."""

    def __init__(self, weight: Tensor, settings: LossSettings) -> None:
        super().__init__()
        self.weight = weight
        self.settings = settings

    def forward(
        self, hidden: Tensor, *, targets: Targets, teacher_hidden: Tensor | None, teacher_head: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        return token_loss(hidden, self.weight, teacher_hidden, teacher_head, targets, self.settings)


class Student(nn.Module):
    def __init__(self, network: Network, head: Tensor, settings: LossSettings) -> None:
        super().__init__()
        self.network = network
        self.head = LossHead(head, settings)

    def forward(
        self,
        *,
        row: PackedRow,
        targets: Targets,
        teacher_hidden: Tensor | None,
        teacher_head: Tensor | None,
        earlier: PromptPass | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Of this rank's `own_tokens`."""
        own = self.network.sequence.own_tokens
        hidden = self.network(row=row, earlier=earlier)[own]
        teacher_hidden = None if teacher_hidden is None else teacher_hidden[own]
        return self.head(hidden, targets=targets[own], teacher_hidden=teacher_hidden, teacher_head=teacher_head)
