"""The optimizer of the objectives' parameters, which train outside the engine and which every rank has in full.

Ranks call an objective different numbers of times, so ZeRO could not gather its weights. Outside the engine they also
keep their dtype, whatever the student's is.
"""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from opsd.config import TrainSettings
from opsd.distributed.optimizer import build_optimizer, clipping_factor
from opsd.distributed.universal import MASTER, MOMENTS
from opsd.distributed.world import World


class ReplicatedOptimizer:
    """An AdamW with the student's hyperparameters, for parameters that are replicated on every rank.

    It updates master weights of at least float32. Every rank must make the same calls.
    """

    def __init__(self, parameters: Sequence[nn.Parameter], settings: TrainSettings, world: World) -> None:
        self._world = world
        self._max_norm = settings.max_grad_norm
        # The master of a float32 or float64 parameter is the same memory.
        self._masters: dict[Tensor, Tensor] = {}
        for parameter in parameters:
            master_dtype = torch.promote_types(parameter.dtype, torch.float32)
            self._masters[parameter] = parameter.detach().to(master_dtype)
        # Adam's state is created here and not at the first step, so that it can be saved or loaded before that.
        self._states = {parameter: _initial_adam_state(master) for parameter, master in self._masters.items()}

        self._optimizer = None
        if parameters:
            self._optimizer = build_optimizer(list(self._masters.values()), settings)
            for parameter in parameters:
                self._optimizer.state[self._masters[parameter]] = self._states[parameter]

    @property
    def parameters(self) -> list[Tensor]:
        """The parameters that this optimizer trains."""
        return list(self._masters)

    def reduce(self, gradients: Mapping[Tensor, Tensor]) -> float:
        """Sum each parameter's gradient over the ranks, keep the sums for the next `step`, and return their total norm.

        `gradients` has this rank's gradients by parameter, and is overwritten. A missing one counts as zero, so a
        parameter that no rank has used gets a gradient of zero, as the student's do.
        """
        summed_gradients = []
        for parameter, master in self._masters.items():
            gradient = gradients[parameter] if parameter in gradients else torch.zeros_like(master)
            self._world.all_reduce(gradient)
            master.grad = gradient
            summed_gradients.append(gradient)
        return nn.utils.get_total_norm(summed_gradients).item()

    @torch.no_grad()
    def step(self, learning_rate: float, total_norm: float) -> None:
        """Clip the gradients from `reduce` and take an optimizer step. `total_norm` includes the student's gradient."""
        if self._optimizer is None:
            return
        factor = clipping_factor(total_norm, self._max_norm)
        for group in self._optimizer.param_groups:
            group["lr"] = learning_rate
            for master in group["params"]:
                master.grad.mul_(factor)
        self._optimizer.step()
        self._optimizer.zero_grad()
        for parameter, master in self._masters.items():
            parameter.copy_(master)

    def state_of(self, parameter: Tensor) -> dict[str, Tensor]:
        """Return a parameter's master weight, Adam moments and step count, by key. They are not copies."""
        return {MASTER: self._masters[parameter], **self._states[parameter]}

    @torch.no_grad()
    def load_state(self, parameter: Tensor, state: Mapping[str, Tensor] | None) -> None:
        """Restore a parameter and its optimizer state from what `state_of` returned.

        If `state` is None, only the master weight changes: it takes the parameter's current values.
        """
        if state is None:
            self._masters[parameter].copy_(parameter)
            return
        for key, tensor in self.state_of(parameter).items():
            tensor.copy_(state[key])
        parameter.copy_(self._masters[parameter])


def _initial_adam_state(master: Tensor) -> dict[str, Tensor]:
    """Return AdamW's state for a weight before its first update: a step count and two moments, all zero."""
    state = {"step": master.new_zeros((), dtype=torch.float32)}
    for key in MOMENTS:
        state[key] = torch.zeros_like(master)
    return state
