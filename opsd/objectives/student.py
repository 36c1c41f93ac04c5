"""The module that an engine trains: one forward from a packed row to the loss."""

from torch import Tensor, nn

from opsd.config.schema import LossSettings
from opsd.models.network import Network
from opsd.objectives.chunked_loss import distillation_loss
from opsd.types import PackedRow


class LossHead(nn.Module):
    """Owns the student's output weight, because ZeRO-3 makes a weight whole only inside its owner's forward."""

    def __init__(self, weight: Tensor, settings: LossSettings) -> None:
        super().__init__()
        self.weight = weight
        self.settings = settings

    def forward(
        self, hidden: Tensor, *, teacher_hidden: Tensor, teacher_head: Tensor, weights: Tensor
    ) -> tuple[Tensor, Tensor]:
        return distillation_loss(hidden, self.weight, teacher_hidden, teacher_head, weights, self.settings)


class Student(nn.Module):
    def __init__(self, network: Network, head: Tensor, settings: LossSettings) -> None:
        super().__init__()
        self.network = network
        self.head = LossHead(head, settings)

    def forward(
        self, *, row: PackedRow, teacher_hidden: Tensor, teacher_head: Tensor, weights: Tensor
    ) -> tuple[Tensor, Tensor]:
        hidden = self.network(row=row)
        return self.head(hidden, teacher_hidden=teacher_hidden, teacher_head=teacher_head, weights=weights)
