"""What can lie over a whole model's weights: an adapter, or the weights of a training checkpoint."""

from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, Protocol

from torch import Tensor

from opsd.models.families.base import Family
from opsd.models.loading.location import Location

Reader = Callable[[Tensor], Tensor]  # from a weight to its values, on the CPU


class Holder(Protocol):
    """A folder or a hub repository with trained weights, which make a model only together with their base."""

    @property
    def location(self) -> Location: ...

    @property
    def folder(self) -> Path:
        """Where its files are on this machine."""

    @property
    def stop_ids(self) -> Collection[int]:
        """The ids at which the replies of its training ended."""

    @property
    def digest(self) -> str:
        """A hash of its weights, which stays the same wherever it or its base is moved."""


class Overlay(Protocol):
    """A holder's weights, fitted to the model that they belong to."""

    def merged(self, model: Any, family: Family, read: Reader) -> Reader:
        """Return a reader that gives what `read` gives for the weights of `model`, with these merged in."""


class Lora(Overlay, Protocol):
    """Plain LoRA, which can also stay apart from its base. It then shares the base's memory, and can go on training."""

    @property
    def layers(self) -> frozenset[str]:
        """The linear layers and the experts' weights that it adapts, named as `lora_targets` names them."""

    @property
    def rank_and_alpha(self) -> tuple[int, float] | None:
        """None if `student.lora` could not describe it, as with rsLoRA or ranks that differ by layer."""

    def attach(self, model: Any, family: Family) -> Any:
        """Put the adapters into `model`, with their values unless it is a skeleton, and return the PEFT model."""
