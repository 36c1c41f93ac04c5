"""A term of the loss: one objective, with its token weights, its reduction, and what it needs from a step."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from opsd.config import Reduction
from opsd.objectives.checks import DeferredChecks
from opsd.objectives.modules import ObjectiveModules
from opsd.objectives.plugin_calls import TokenLosses, call_objective
from opsd.plugins import STUDENT, Plugin, PluginInput, TokenBatch


@dataclass(frozen=True)
class ServedObstacle:
    """The reason why an objective cannot use a served teacher, which provides only a few logprobs for each token.

    Both fields are phrases of an error message.
    """

    cause: str  # what needs the whole vocabulary
    remedy: str  # what the user can change instead of loading the teacher locally


@dataclass(frozen=True)
class Term:
    """One objective of a run, with a description of everything that a step must prepare for it.

    Attributes:
        function: Maps a `TokenBatch` to a loss for each token. A user's objective is a `Plugin`.
        writes_gradient: Whether `function` computes its gradient without autograd. It then also takes the tokens'
            weights, and a tensor to which it writes the weighted loss's gradient with respect to the logits.
        reads: The values that it uses and that take work to provide, such as a teacher's logits or the advantages.
        token_weights: The plug-in that weighs its tokens, if any.
        reduction: How its token losses are combined: `token_mean`, `sample_mean` or `sum`.
        is_divergence: Whether it is the divergence that the metrics and the report show.
        scales_with_advantage: Whether it is proportional to the advantage. A zero-advantage sample is then skipped.
        trains_on_demonstration: Whether it trains on the reply that the row provides, instead of on the samples.
        needs_old_logprobs: Whether it needs the old policy's logprobs in a step that has several updates.
        served_obstacle: Why it cannot use a served teacher, or None if it can.
        reads_logits: Whether it uses any model's logits. If not, it needs little memory and gets more tokens at once.
        modules: The run's objective modules, which accumulate the gradients of its parameters.
    """

    function: Callable[..., Tensor]
    writes_gradient: bool = False
    reads: frozenset[PluginInput] = frozenset()
    token_weights: Plugin | None = None
    reduction: Reduction = "token_mean"
    is_divergence: bool = False
    scales_with_advantage: bool = False
    trains_on_demonstration: bool = False
    needs_old_logprobs: bool = True
    served_obstacle: ServedObstacle | None = None
    reads_logits: bool = True
    modules: ObjectiveModules = field(default_factory=ObjectiveModules)

    @property
    def is_plugin(self) -> bool:
        """Whether the objective is a user's, and not a built-in one."""
        return isinstance(self.function, Plugin)

    @property
    def teachers(self) -> set[str]:
        """The roles of the teachers whose logits or hidden states the objective is known to use."""
        return {plugin_input.role for plugin_input in self.reads if plugin_input.what in ("logits", "hidden states")}

    def run(self, batch: TokenBatch, weights: Tensor, checks: DeferredChecks | None = None) -> TokenLosses:
        """Call the objective, and return each token's loss with the gradients of their weighted sum.

        Args:
            batch: The tokens.
            weights: [tokens], each token's weight in the loss.
            checks: Collects the checks of a plug-in's values, for the caller to settle later. If it is None, they are
                settled before this returns.
        """
        if self.writes_gradient:
            gradient = torch.empty_like(batch.student_logits)
            loss = self.function(batch, weights, gradient)
            return TokenLosses(loss, gradient)
        if not isinstance(self.function, Plugin):
            return self._run_with_autograd(batch, weights)

        plugin_checks = checks or DeferredChecks()
        result = call_objective(self.function, self.modules, batch, weights, plugin_checks)
        if checks is None:
            plugin_checks.settle()
        return result

    @torch.enable_grad()
    def _run_with_autograd(self, batch: TokenBatch, weights: Tensor) -> TokenLosses:
        """Call a built-in objective, and differentiate its weighted sum with respect to the student's logits."""
        student_logits = batch.student_logits.detach().requires_grad_()

        def logits_with_gradient(role: str) -> Tensor:
            return student_logits if role == STUDENT else batch._logits(role)

        loss = self.function(replace(batch, _logits=logits_with_gradient))
        (gradient,) = torch.autograd.grad(loss, student_logits, weights)
        return TokenLosses(loss.detach(), gradient)
