"""The module that an engine trains: one forward from a packed sequence to the loss."""

from torch import Tensor, nn

from opsd.models import Backbone, Head
from opsd.objectives.chunked_loss import token_loss
from opsd.objectives.loss import Loss
from opsd.objectives.targets import Targets
from opsd.objectives.token_stats import TokenStats
from opsd.types import PackedSequence


class LossHead(nn.Module):
    """Owns the student's output weights, because ZeRO-3 makes a weight whole only inside its owner's forward."""

    def __init__(self, head: Head) -> None:
        super().__init__()
        self.weight, self.bias = head.weight, head.bias
        self._head = head

    def forward(self, hidden: Tensor, *, targets: Targets, loss: Loss) -> tuple[Tensor, TokenStats]:
        return token_loss(hidden, self._head, targets.spans, loss)


class Student(nn.Module):
    """A checkpoint names weights by these attributes, so `network` and `head` cannot be renamed."""

    def __init__(self, backbone: Backbone) -> None:
        super().__init__()
        self.network = backbone
        self.head = LossHead(backbone.head)

    def forward(self, *, packed: PackedSequence, targets: Targets, loss: Loss) -> tuple[Tensor, TokenStats]:
        hidden = self.network(packed=packed)
        return self.head(hidden.index_select(0, targets.indices.to(hidden.device)), targets=targets, loss=loss)
