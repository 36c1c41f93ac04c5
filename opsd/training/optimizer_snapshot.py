"""Keeps the last whole step within reach of a checkpoint, while the next one makes its several updates."""

from collections.abc import Mapping

import torch
from torch import Tensor

from opsd.config import Config
from opsd.distributed import Engine, explain_memory
from opsd.objectives import Term


class OptimizerSnapshot:
    """A copy of the master weights and their moments, in host memory.

    A user's objective may fail after a step's first update. Nothing else can, so no other run pays for the copy.
    """

    def __init__(self, engine: Engine, terms: Mapping[str, Term], config: Config) -> None:
        self._engine = engine
        self._config = config
        self._is_needed = config.train.updates_per_step > 1 and any(term.is_plugin for term in terms.values())
        self._updates = engine.updates
        self._copies: list[Tensor] | None = None

    @torch.no_grad()
    def take(self) -> None:
        """Note the state at the end of a step. The step that a job resumes from has its checkpoint instead."""
        self._updates = self._engine.updates
        self._copies = None
        if self._is_needed and (state := self._engine.optimizer_state()) is not None:
            with explain_memory("optimizer", self._config):
                self._copies = [tensor.to("cpu", copy=True) for tensor in state]

    @torch.no_grad()
    def restore(self) -> bool:
        """Go back to the snapshot, and return whether a checkpoint would now hold it. Training cannot go on from it."""
        if self._engine.updates != self._updates and self._copies:
            for tensor, copy in zip(self._engine.optimizer_state() or (), self._copies, strict=True):
                tensor.copy_(copy)
            self._engine.updates = self._updates
        return self._engine.updates == self._updates
