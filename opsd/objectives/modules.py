"""The registry of objectives that are `nn.Module`s, with their trainable parameters and accumulated gradients."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from opsd.plugins import Plugin


def underlying_module(target: Any) -> nn.Module | None:
    """Return the `nn.Module` that a callable is or is a method of, looking through any `partial`, or else None."""
    if isinstance(target, partial):
        return underlying_module(target.func)
    owner = target.__self__ if inspect.ismethod(target) else target
    return owner if isinstance(owner, nn.Module) else None


def has_trainable_parameters(module: nn.Module) -> bool:
    """Return whether any of a module's parameters requires a gradient."""
    return any(parameter.requires_grad for parameter in module.parameters())


@dataclass(eq=False)
class ObjectiveModule:
    """One objective that is an `nn.Module`, or a method of one.

    Attributes:
        plugin: The objective as it is called.
        module: The module itself.
        is_given: Whether it is an instance that was passed to `opsd.train`, whose caller reads the trained values.
        is_imported: Whether it is an instance that was imported from a file, and so outlives the run.
        saves_parameters: Whether checkpoints have its parameters, because it trains or once did. They always have its
            buffers.
    """

    plugin: Plugin
    module: nn.Module
    is_given: bool
    is_imported: bool
    saves_parameters: bool = False


class ObjectiveModules:
    """All of a run's objectives that are modules. Several objectives may share a module, or a part of one.

    Attributes:
        by_objective: The modules, by the name of their objective.
    """

    def __init__(self) -> None:
        self.by_objective: dict[str, ObjectiveModule] = {}
        self._final_parameters: list[nn.Parameter] | None = None
        self._gradients: dict[Tensor, Tensor] = {}  # by parameter

    @property
    def parameters(self) -> list[nn.Parameter]:
        """The trainable parameters, each once and in the same order on every rank. Until `settle`, more may appear."""
        if self._final_parameters is not None:
            return self._final_parameters
        modules = nn.ModuleList(entry.module for entry in self.by_objective.values())
        return [parameter for parameter in modules.parameters() if parameter.requires_grad]

    def settle(self) -> None:
        """Fix the list of trainable parameters and discard their gradients, once a trial has run any lazy layers."""
        self._gradients = {}
        self._final_parameters = self.parameters
        for entry in self.by_objective.values():
            entry.saves_parameters = has_trainable_parameters(entry.module)

    def add_gradients(self, gradients: Mapping[Tensor, Tensor]) -> None:
        """Accumulate one call's gradients, keyed by parameter, in at least float32. No `grad` attribute is touched."""
        for parameter, gradient in gradients.items():
            if parameter not in self._gradients:
                dtype = torch.promote_types(parameter.dtype, torch.float32)
                self._gradients[parameter] = torch.zeros_like(parameter, dtype=dtype)
            self._gradients[parameter].add_(gradient)

    def take_gradients(self) -> dict[Tensor, Tensor]:
        """Return this rank's accumulated gradients by parameter, and reset them. An unused parameter has no entry."""
        gradients = self._gradients
        self._gradients = {}
        return gradients
