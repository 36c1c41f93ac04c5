"""A copy of the optimizer's state after a step, which can still be saved if the next step fails half way."""

from collections.abc import Mapping

import torch
from torch import Tensor

from opsd.config import Config
from opsd.distributed import Engine, explain_memory
from opsd.objectives import Term


class OptimizerSnapshot:
    """A copy of the master weights and their moments, in host memory.

    A step with several updates can fail after its first update has changed the weights, but only in a user's objective.
    So the copy is made only if a run has both several updates a step and such an objective.
    """

    def __init__(self, engine: Engine, terms: Mapping[str, Term], config: Config) -> None:
        self._engine = engine
        self._config = config
        self._is_needed = config.train.updates_per_step > 1 and any(term.is_plugin for term in terms.values())
        self._updates = engine.updates
        self._copies: list[Tensor] | None = None

    @torch.no_grad()
    def take(self) -> None:
        """Record the engine's update count at the end of a step, and copy the optimizer's state if this run needs that.

        The step that a job resumes from needs no snapshot, since it has a checkpoint.
        """
        self._updates = self._engine.updates
        self._copies = None
        if not self._is_needed:
            return
        state = self._engine.optimizer_state()
        if state is not None:
            with explain_memory("optimizer", self._config):
                self._copies = [tensor.to("cpu", copy=True) for tensor in state]

    @torch.no_grad()
    def restore(self) -> bool:
        """Undo the optimizer's updates since the snapshot if possible, and return whether it is in that state again.

        The state is then fit to be saved in a checkpoint, but training cannot go on from it.
        """
        if self._engine.updates != self._updates and self._copies:
            for tensor, copy in zip(self._engine.optimizer_state() or (), self._copies, strict=True):
                tensor.copy_(copy)
            self._engine.updates = self._updates
        return self._engine.updates == self._updates
