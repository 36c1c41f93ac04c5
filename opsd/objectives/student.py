"""The module that the DDP or ZeRO engine trains, whose forward pass goes from a packed sequence to the loss."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch import Tensor, nn

from opsd.distributed import universal
from opsd.models import Backbone, Family, Head
from opsd.objectives.chunked_loss import token_loss
from opsd.objectives.loss import Loss
from opsd.objectives.targets import LossTargets
from opsd.objectives.token_stats import TokenStats
from opsd.types import PackedSequence

# Creates a context manager that raises one rank's error on all ranks, such as `World.sync_errors`.
Guard = Callable[[], AbstractContextManager[None]]
_NO_GUARDS = (nullcontext, nullcontext)


class LossHead(nn.Module):
    """The student's LM head together with the loss.

    They are one module because ZeRO-3 gathers a weight only during the forward pass of the module that owns it.
    """

    def __init__(self, head: Head) -> None:
        super().__init__()
        self.weight = head.weight
        self.bias = head.bias
        self._head = head

    def forward(self, hidden: Tensor, *, targets: LossTargets, loss: Loss, guard: Guard) -> tuple[Tensor, TokenStats]:
        """Return the scalar loss and the per-token statistics for the [tokens, hidden] states of `targets`."""
        with guard():
            return token_loss(hidden, self._head, targets.spans, loss)


class Student(nn.Module):
    """The student's backbone, LM head and loss, as the one module that the engine wraps.

    Checkpoints name the weights by the attributes `network` and `head`, so those must not be renamed.
    """

    def __init__(self, backbone: Backbone) -> None:
        super().__init__()
        self.network = backbone
        self.head = LossHead(backbone.head)

    def forward(
        self, *, packed: PackedSequence, targets: LossTargets, loss: Loss, guards: tuple[Guard, Guard] = _NO_GUARDS
    ) -> tuple[Tensor, TokenStats]:
        """Run the student on a micro-batch, and return its scalar loss and each token's losses and metrics.

        Args:
            packed: The micro-batch's prompts and completions.
            targets: The tokens whose loss this rank computes, with their weights and teachers.
            loss: The objectives and their settings.
            guards: The error guards to enter around the backbone and around the loss. They are passed in because they
                must lie between the engine's collective calls.
        """
        network_guard, loss_guard = guards
        with network_guard():
            hidden = self.network(packed=packed)  # [completion tokens, hidden]
            loss_indices = targets.indices.to(hidden.device, non_blocking=True)
            hidden = hidden.index_select(0, loss_indices)  # [loss tokens, hidden]
        return self.head(hidden, targets=targets, loss=loss, guard=loss_guard)


def checkpoint_names(family: Family, model: Any) -> dict[Tensor, str]:
    """Map each trainable weight of a transformers model to the name that a training checkpoint stores it under.

    The names are those that the weights would have inside a `Student`, with either kind of backbone. The model is not
    run.
    """
    parts = family.parts(model)
    network_parts = dict(zip(("tower", "projector", "decoder"), parts.as_weights(), strict=True))
    network = nn.ModuleDict(network_parts)  # type: ignore[arg-type]
    student = nn.ModuleDict({"network": network, "head": parts.head})
    return {weight: name for name, weight in universal.trained_weights(student).items()}
