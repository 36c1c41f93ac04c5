"""The terms of a run's loss: each objective with its token weights and its mean, and one call of it."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from opsd.config import Config, ObjectiveSettings, PluginSettings, Reduction
from opsd.objectives.built_in import BUILT_IN
from opsd.objectives.frozen_plugins import require_frozen, require_no_trainable_input
from opsd.objectives.token_weights import position_decay
from opsd.plugins import Objective, Plugin, Reading, TokenBatch, load_plugin


@dataclass(frozen=True)
class Term:
    function: Objective  # a `Plugin`, if it is the user's
    reads: frozenset[Reading]
    token_weights: Plugin | None = None
    reduction: Reduction = "token_mean"

    @property
    def teachers(self) -> set[str]:
        """Those whose logits it is known to read."""
        return {reading.role for reading in self.reads if reading.what == "logits"}

    def run(self, batch: TokenBatch, weights: Tensor) -> tuple[Tensor, Tensor]:
        """Each token's loss, and the gradient of their weighted sum in the batch's logits."""
        logits = batch.student_logits.detach().requires_grad_()
        with torch.enable_grad():
            if isinstance(self.function, Plugin):
                return _run_plugin(self.function, batch, logits, weights)
            loss = self.function(replace(batch, student_logits=logits))
            return loss.detach(), torch.autograd.grad(loss, logits, weights)[0]


def load_terms(config: Config) -> dict[str, Term]:
    """By their names in the routing. What a plug-in reads is left for its trial to fill in."""
    loss, loaded = config.loss, list[tuple[PluginSettings, Plugin]]()

    def weights_of(settings: PluginSettings, setting: str) -> Plugin:
        """Objectives with the same weights share one plug-in, which is then called once."""
        if (plugin := next((each for known, each in loaded if known == settings), None)) is None:
            objects = {**config.objects, "position_decay": position_decay}
            plugin = load_plugin("token weights function", settings.name, settings.arguments, setting, objects)
            require_frozen(plugin)
            loaded.append((settings, plugin))
        return plugin

    terms = {}
    for name in dict.fromkeys([*loss.routing.objectives, *config.routing_at(1).objectives]):
        own, setting = loss.objectives.get(name, ObjectiveSettings()), f"loss.objectives.{name}"
        function: Objective
        reads: Iterable[Reading] = ()
        if name in BUILT_IN:
            function, reads = partial(BUILT_IN[name][0], config=config), BUILT_IN[name][1]
        else:
            where = setting if name in loss.objectives else "loss.routing"
            function = load_plugin("objective", own.name or name, own.arguments, where, config.objects)
            require_frozen(function)
        # A first phase of SFT is plain SFT, and takes nothing from the method that follows it.
        shared = loss if name in loss.routing.objectives else ObjectiveSettings()
        weights = own.token_weights or shared.token_weights
        plugin = weights_of(weights, f"{setting if own.token_weights else 'loss'}.token_weights") if weights else None
        terms[name] = Term(function, frozenset(reads), plugin, own.reduction or shared.reduction or "token_mean")
    return terms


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
