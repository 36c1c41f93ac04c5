"""Keeps the last whole step within reach of a checkpoint, while the next one makes its several updates."""

import torch
from torch import Tensor

from opsd.distributed import explain_memory
from opsd.plugins import Plugin
from opsd.setup.run import Components


class Undo:
    """A user's objective may fail after a step's first update. Nothing else can, so no other run pays for the copy."""

    def __init__(self, components: Components) -> None:
        self._config, self._engine, self._updates = components.config, components.engine, components.engine.updates
        has_plugins = any(isinstance(term.function, Plugin) for term in components.method.terms.values())
        self._is_needed = has_plugins and self._config.train.updates_per_step > 1
        self._copies: list[Tensor] | None = None

    @torch.no_grad()
    def mark(self) -> None:
        """Call after each step. The one that a job resumes from has its checkpoint."""
        self._updates, self._copies = self._engine.updates, None
        if self._is_needed and (state := self._engine.optimizer_state()) is not None:
            with explain_memory("optimizer", self._config):
                self._copies = [each.to("cpu", copy=True) for each in state]

    @torch.no_grad()
    def rewind(self) -> bool:
        """Returns whether a checkpoint would now be that of the mark. The engine cannot train on from it."""
        if self._engine.updates != self._updates and self._copies:
            for tensor, copy in zip(self._engine.optimizer_state() or (), self._copies, strict=True):
                tensor.copy_(copy)
            self._engine.updates = self._updates
        return self._engine.updates == self._updates
