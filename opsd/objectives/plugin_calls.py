"""One call of a user's objective: the inputs that it is given, its gradients, and the validation of its results."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opsd.errors import UserError
from opsd.objectives.checks import DeferredChecks
from opsd.objectives.frozen_plugins import parameters_in_graph
from opsd.objectives.modules import ObjectiveModules
from opsd.plugins import STUDENT, Plugin, Sample, TokenBatch


class TokenLosses(NamedTuple):
    """An objective's loss for each token, and the gradients of their weighted sum.

    Attributes:
        loss: [tokens], before any weights.
        logits_gradient: [tokens, vocab], or None if the loss does not depend on the student's logits.
        hidden_gradient: [tokens, hidden], or None if the loss does not use the student's hidden states directly. It
            excludes the part that flows through the logits.
    """

    loss: Tensor
    logits_gradient: Tensor | None
    hidden_gradient: Tensor | None = None


class _PluginInputs:
    """The logits and hidden states for one call of a plug-in, with a record of those that it asked for.

    The plug-in gets copies, so that it can work in place without spoiling the next objective's inputs.
    """

    def __init__(self, batch: TokenBatch) -> None:
        self._batch = batch
        self.student_leaves: dict[str, Tensor] = {}  # autograd leaves for "logits" and "hidden", once they are used
        self.used_tensors: list[Tensor] = []  # the originals, of all models

    def logits(self, role: str) -> Tensor:
        """Return a copy of a model's logits, as [tokens, vocab]."""
        return self._tracked_copy("logits", role, self._batch._logits(role))

    def hidden(self, role: str) -> Tensor:
        """Return a float32 copy of a model's last hidden states, as [tokens, hidden]."""
        return self._tracked_copy("hidden", role, self._batch._hidden(role).float())

    # The batch caches the student's copy, so it needs a gradient even if the plug-in first asks for it under `no_grad`.
    @torch.enable_grad()
    def _tracked_copy(self, kind: str, role: str, values: Tensor) -> Tensor:
        """Record that a tensor was used, and return a copy. The student's copy descends from a new autograd leaf."""
        self.used_tensors.append(values)
        if role == STUDENT:
            values = self.student_leaves.setdefault(kind, values.detach().requires_grad_())
        return values.clone()


@torch.enable_grad()
def call_objective(
    plugin: Plugin, modules: ObjectiveModules, batch: TokenBatch, weights: Tensor, checks: DeferredChecks
) -> TokenLosses:
    """Call a user's objective on some tokens, and differentiate the weighted sum of its losses with autograd.

    Args:
        plugin: The objective.
        modules: Accumulates the gradients of the objective's own parameters, if it has any.
        batch: The tokens.
        weights: [tokens], each token's weight in the loss.
        checks: Receives the checks that the losses, gradients and logged metrics are finite.
    """
    inputs = _PluginInputs(batch)
    metric_checks: list[tuple[str, Tensor]] = []  # each logged metric's name, and whether its values are finite

    def log(name: str, value: Any) -> None:
        values = torch.as_tensor(value).detach()
        metric_checks.append((name, values.isfinite().all()))
        batch._log(name, values)

    returned = plugin(replace(batch, _logits=inputs.logits, _hidden=inputs.hidden, _log=log))
    for name, is_finite in metric_checks:
        checks.require(is_finite, partial(plugin.error, f"cannot go on: its metric {name} is NaN or infinite"))
    loss = _validated_losses(plugin, returned, len(weights))

    parameters = parameters_in_graph(plugin, loss, set(modules.parameters))
    gradients = _weighted_gradients(plugin, loss, [*inputs.student_leaves.values(), *parameters], weights)
    loss = loss.detach().to(weights)
    input_gradients = {kind: gradients[leaf] for kind, leaf in inputs.student_leaves.items() if leaf in gradients}
    parameter_gradients = {parameter: gradients[parameter] for parameter in parameters if parameter in gradients}
    modules.add_gradients(parameter_gradients)

    _require_finite(plugin, batch, inputs.used_tensors, loss, input_gradients, parameter_gradients, checks)
    return TokenLosses(loss, input_gradients.get("logits"), input_gradients.get("hidden"))


def _validated_losses(plugin: Plugin, returned: Any, tokens: int) -> Tensor:
    """Return an objective's result as a [tokens] tensor, or raise a `UserError` if it has another type or shape."""
    if not isinstance(returned, Tensor):
        description = f"a {type(returned).__name__}"
    elif returned.shape == (tokens,):
        return returned
    elif returned.shape == () and tokens == 1:
        return returned[None]  # on a batch of one token, an objective's `squeeze()` also removes the token axis
    else:
        description = f"shape {list(returned.shape)}"
    raise plugin.error(f"should return a tensor of shape [{tokens}], a loss for each token, and returned {description}")


def _weighted_gradients(
    plugin: Plugin, loss: Tensor, leaves: Sequence[Tensor], weights: Tensor
) -> dict[Tensor, Tensor]:
    """Return the gradient of `(weights * loss).sum()` with respect to each of the `leaves` that it depends on.

    Raises:
        UserError: If it depends on none of them, so that the objective would train nothing.
    """
    gradients = {}
    if loss.requires_grad and leaves:
        with plugin.reporting_failures():
            leaf_gradients = torch.autograd.grad(loss, leaves, weights.to(loss), allow_unused=True)
        for leaf, gradient in zip(leaves, leaf_gradients, strict=True):
            if gradient is not None:
                gradients[leaf] = gradient.to_dense()  # an embedding's may be sparse, which AdamW does not accept
    if not gradients:
        raise plugin.error(
            "returned a loss without a gradient in batch.student_logits, in batch.student_hidden or in a parameter of "
            "its own. Look for `detach` or `no_grad`; to leave tokens out, multiply their loss by 0"
        )
    return gradients


def _require_finite(
    plugin: Plugin,
    batch: TokenBatch,
    used_tensors: Sequence[Tensor],
    loss: Tensor,
    input_gradients: Mapping[str, Tensor],
    parameter_gradients: Mapping[Tensor, Tensor],
    checks: DeferredChecks,
) -> None:
    """Register the checks that an objective's losses and gradients are finite.

    They pass regardless if one of `used_tensors`, the objective's inputs, is not finite. That is a model's fault and
    not the objective's, and the step reports it.
    """
    input_sums = [loss.new_zeros(())]  # so that the list is never empty
    input_sums += [tensor.sum() for tensor in used_tensors]
    is_model_at_fault = ~torch.stack(input_sums).isfinite().all()

    token_values = [("loss", loss)]
    token_values += [("gradient", gradient.sum(-1)) for gradient in input_gradients.values()]
    for quantity, values in token_values:
        is_finite = values.isfinite()  # [tokens]
        make_error = partial(_non_finite_error, plugin, quantity, is_finite, batch.samples, batch.positions)
        checks.require(is_finite.all() | is_model_at_fault, make_error)

    if parameter_gradients:
        is_finite = torch.stack([gradient.sum().isfinite() for gradient in parameter_gradients.values()]).all()
        make_error = partial(plugin.error, "gave one of its parameters a gradient that is NaN or infinite")
        checks.require(is_finite | is_model_at_fault, make_error)


def _non_finite_error(
    plugin: Plugin, quantity: str, is_finite: Tensor, samples: Sequence[Sample], positions: Tensor
) -> UserError:
    """Build the error that names the row and position of the first token whose loss or gradient is not finite."""
    token = int(is_finite.int().argmin())
    row_id = samples[token].row["id"]
    return plugin.error(
        f"gave a {quantity} that is NaN or infinite, for token {positions[token]} of a sample of row {row_id}"
    )
