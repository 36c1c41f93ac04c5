"""A term of a run's loss: an objective with its token weights, its mean and its needs, and one call of it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from opsd.config import Reduction
from opsd.objectives.frozen_plugins import require_no_trainable_input
from opsd.plugins import Objective, Plugin, Reading, TokenBatch


@dataclass(frozen=True)
class ServedObstacle:
    """Why a teacher that gives a few log-probabilities for each token is not enough for an objective."""

    cause: str
    remedy: str


@dataclass(frozen=True)
class Term:
    """One objective of a run, with all that it needs from the step."""

    function: Objective  # a `Plugin`, if it is the user's
    reads: frozenset[Reading] = frozenset()
    token_weights: Plugin | None = None
    reduction: Reduction = "token_mean"
    is_divergence: bool = False  # whether it is the divergence that the metrics and the report show
    scales_with_advantage: bool = False  # if so, a sample of zero advantage needs no pass
    trains_on_demonstration: bool = False  # on the row's own reply, in place of the samples
    needs_old_logprobs: bool = True  # where a step has several updates
    served_obstacle: ServedObstacle | None = None

    @property
    def is_plugin(self) -> bool:
        return isinstance(self.function, Plugin)

    @property
    def teachers(self) -> set[str]:
        """The roles whose logits it is known to read."""
        return {reading.role for reading in self.reads if reading.what == "logits"}

    def run(self, batch: TokenBatch, weights: Tensor) -> tuple[Tensor, Tensor]:
        """Return each token's loss, and the gradient of their weighted sum in the batch's logits."""
        logits = batch.student_logits.detach().requires_grad_()
        with torch.enable_grad():
            if isinstance(self.function, Plugin):
                return _run_plugin(self.function, batch, logits, weights)
            loss = self.function(replace(batch, student_logits=logits))
            return loss.detach(), torch.autograd.grad(loss, logits, weights)[0]


def _run_plugin(plugin: Plugin, batch: TokenBatch, logits: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    read = [logits]

    def copied(role: str, original: Callable[[str], Tensor] = batch._logits) -> Tensor:
        read.append(original(role))
        return read[-1].clone()

    # It gets copies, so that it can work in place without spoiling the next objective's inputs.
    loss: Any = plugin(replace(batch, student_logits=logits.clone(), _logits=copied))
    if isinstance(loss, Tensor) and loss.shape == () and len(logits) == 1:
        loss = loss[None]  # `squeeze()` leaves no axis of a chunk of one token
    if not isinstance(loss, Tensor) or loss.shape != batch.ids.shape:
        found = f"shape {list(loss.shape)}" if isinstance(loss, Tensor) else f"a {type(loss).__name__}"
        raise plugin.error(
            f"should return a tensor of shape [{len(logits)}], a loss for each token, and returned {found}"
        )
    require_no_trainable_input(plugin, loss)
    with plugin.blamed():
        (gradient,) = (
            torch.autograd.grad(loss, logits, weights.to(loss), allow_unused=True) if loss.requires_grad else [None]
        )
    if gradient is None:
        raise plugin.error(
            "returned a loss without a gradient in batch.student_logits. Look for `detach` or `no_grad`; "
            "to leave tokens out, multiply their loss by 0"
        )
    loss = loss.detach().to(weights)
    for what, values in (("loss", loss), ("gradient", gradient.sum(-1))):
        # Logits that are not finite are a model's fault, which the step reports.
        if not (finite := values.isfinite()).all() and all(each.isfinite().all() for each in read):
            at = int(finite.int().argmin())
            row = batch.samples[at].row["id"]
            raise plugin.error(
                f"gave a {what} that is NaN or infinite, for token {batch.positions[at]} of a sample of row {row}"
            )
    return loss, gradient
