"""A term of a run's loss: an objective with its token weights, its mean and its needs, and one call of it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from opsd.config import Reduction
from opsd.errors import UserError
from opsd.objectives.checks import Checks
from opsd.objectives.frozen_plugins import require_no_trainable_input
from opsd.plugins import Plugin, Reading, Sample, TokenBatch


@dataclass(frozen=True)
class ServedObstacle:
    """Why a teacher that gives a few log-probabilities for each token is not enough for an objective."""

    cause: str
    remedy: str


@dataclass(frozen=True)
class Term:
    """One objective of a run, with all that it needs from the step."""

    function: Callable[..., Tensor]  # from a `TokenBatch` to each token's loss; a `Plugin`, if it is the user's
    # If so, it needs no autograd: it also takes the tokens' weights, and a tensor for the weighted sum's gradient.
    writes_gradient: bool = False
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

    def run(self, batch: TokenBatch, weights: Tensor, checks: Checks | None = None) -> tuple[Tensor, Tensor]:
        """Return each token's loss, and the gradient of their weighted sum in the batch's logits.

        A plug-in's values are checked before this returns, unless the caller gives `checks` and settles them.
        """
        if self.writes_gradient:
            gradient = torch.empty_like(batch.student_logits)
            return self.function(batch, weights, gradient), gradient
        logits = batch.student_logits.detach().requires_grad_()
        with torch.enable_grad():
            if not isinstance(self.function, Plugin):
                loss = self.function(replace(batch, student_logits=logits))
                return loss.detach(), torch.autograd.grad(loss, logits, weights)[0]
            plugin_checks = checks or Checks()
            results = _run_plugin(self.function, batch, logits, weights, plugin_checks)
        if checks is None:
            plugin_checks.settle()
        return results


def _run_plugin(
    plugin: Plugin, batch: TokenBatch, logits: Tensor, weights: Tensor, checks: Checks
) -> tuple[Tensor, Tensor]:
    read_logits = [logits.detach()]
    logged: list[tuple[str, Tensor]] = []  # each metric's name, and whether its values are finite

    def copied_logits(role: str) -> Tensor:
        read_logits.append(batch._logits(role))
        return read_logits[-1].clone()

    def log(name: str, given: Any) -> None:
        values = torch.as_tensor(given).detach()
        logged.append((name, values.isfinite().all()))
        batch._log(name, values)

    # It gets copies, so that it can work in place without spoiling the next objective's inputs.
    returned = plugin(replace(batch, student_logits=logits.clone(), _logits=copied_logits, _log=log))
    for name, is_finite in logged:
        checks.require(is_finite, partial(plugin.error, f"cannot go on: its metric {name} is NaN or infinite"))
    loss = _as_token_losses(plugin, returned, len(logits))
    gradient = _gradient_of(plugin, loss, logits, weights)
    loss = loss.detach().to(weights)

    # Logits that are not finite are a model's fault, which the step reports.
    is_models_fault = ~torch.stack([values.sum() for values in read_logits]).isfinite().all()
    for what, values in (("loss", loss), ("gradient", gradient.sum(-1))):
        is_finite = values.isfinite()
        error = partial(_not_finite, plugin, what, is_finite, batch.samples, batch.positions)
        checks.require(is_finite.all() | is_models_fault, error)
    return loss, gradient


def _as_token_losses(plugin: Plugin, returned: Any, tokens: int) -> Tensor:
    if isinstance(returned, Tensor) and returned.shape == () and tokens == 1:
        return returned[None]  # `squeeze()` leaves no axis of a piece of one token
    if isinstance(returned, Tensor) and returned.shape == (tokens,):
        return returned
    found = f"shape {list(returned.shape)}" if isinstance(returned, Tensor) else f"a {type(returned).__name__}"
    raise plugin.error(f"should return a tensor of shape [{tokens}], a loss for each token, and returned {found}")


def _gradient_of(plugin: Plugin, loss: Tensor, logits: Tensor, weights: Tensor) -> Tensor:
    require_no_trainable_input(plugin, loss)
    gradient = None
    if loss.requires_grad:
        with plugin.blamed():
            (gradient,) = torch.autograd.grad(loss, logits, weights.to(loss), allow_unused=True)
    if gradient is None:
        raise plugin.error(
            "returned a loss without a gradient in batch.student_logits. Look for `detach` or `no_grad`; "
            "to leave tokens out, multiply their loss by 0"
        )
    return gradient


def _not_finite(
    plugin: Plugin, what: str, is_finite: Tensor, samples: Sequence[Sample], positions: Tensor
) -> UserError:
    token = int(is_finite.int().argmin())
    row = samples[token].row["id"]
    return plugin.error(f"gave a {what} that is NaN or infinite, for token {positions[token]} of a sample of row {row}")
