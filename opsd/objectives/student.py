"""The module that an engine trains: one forward from a packed sequence to the loss."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch import Tensor, nn

from opsd.distributed import universal
from opsd.models import Backbone, Family, Head
from opsd.objectives.chunked_loss import token_loss
from opsd.objectives.loss import Loss
from opsd.objectives.targets import Targets
from opsd.objectives.token_stats import TokenStats
from opsd.types import PackedSequence

Guard = Callable[[], AbstractContextManager[None]]
_UNGUARDED = nullcontext, nullcontext


class LossHead(nn.Module):
    """Owns the student's output weights, because ZeRO-3 makes a weight whole only inside its owner's forward."""

    def __init__(self, head: Head) -> None:
        super().__init__()
        self.weight = head.weight
        self.bias = head.bias
        self._head = head

    def forward(self, hidden: Tensor, *, targets: Targets, loss: Loss, guard: Guard) -> tuple[Tensor, TokenStats]:
        with guard():
            return token_loss(hidden, self._head, targets.spans, loss)


class Student(nn.Module):
    """A checkpoint names weights by these attributes, so `network` and `head` cannot be renamed."""

    def __init__(self, backbone: Backbone) -> None:
        super().__init__()
        self.network = backbone
        self.head = LossHead(backbone.head)

    def forward(
        self, *, packed: PackedSequence, targets: Targets, loss: Loss, guards: tuple[Guard, Guard] = _UNGUARDED
    ) -> tuple[Tensor, TokenStats]:
        """`guards` are entered around the network and around the loss, between the engine's own collective calls."""
        with guards[0]():
            hidden = self.network(packed=packed)
            hidden = hidden.index_select(0, targets.indices.to(hidden.device, non_blocking=True))
        return self.head(hidden, targets=targets, loss=loss, guard=guards[1])


def checkpoint_names(family: Family, model: Any) -> dict[Tensor, str]:
    """What a `Student` of this model, on either path, calls each weight that trains. The model is not run."""
    parts = family.parts(model)
    network = nn.ModuleDict(dict(zip(("tower", "projector", "decoder"), parts.as_weights(), strict=True)))  # type: ignore[arg-type]
    student = nn.ModuleDict({"network": network, "head": parts.head})
    return {weight: name for name, weight in universal.trained_weights(student).items()}
