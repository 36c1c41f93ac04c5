"""Protocols for trained weights that apply on top of a base model: an adapter, or a training checkpoint."""

from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, Protocol

from torch import Tensor

from opsd.models.families.base import Family
from opsd.models.loading.location import Location

# Maps a parameter of a lazily opened model, which may be only a placeholder, to its values on the CPU.
WeightReader = Callable[[Tensor], Tensor]


class Holder(Protocol):
    """A folder or hub repository with trained weights, which form a model only together with their base model."""

    @property
    def location(self) -> Location:
        """The folder or hub repository."""

    @property
    def folder(self) -> Path:
        """The local folder that contains its files."""

    @property
    def stop_ids(self) -> Collection[int]:
        """The ids of the stop tokens that it was trained with."""

    @property
    def digest(self) -> str:
        """A hash of its weights, which stays the same wherever it or its base model is moved."""


class Overlay(Protocol):
    """The weights of an adapter or a checkpoint, matched to the parameters of their base model."""

    def merged(self, model: Any, family: Family, read: WeightReader) -> WeightReader:
        """Wrap `read` in a reader that returns each weight of `model` with this overlay merged in."""


class Lora(Overlay, Protocol):
    """A plain LoRA adapter, which can either be merged or stay separate from its base model.

    A separate adapter shares the base model's memory, and can go on training.
    """

    @property
    def layers(self) -> frozenset[str]:
        """The linear layers and expert weights that it adapts, named as `lora_targets` names them."""

    @property
    def rank_and_alpha(self) -> tuple[int, float] | None:
        """Its rank and alpha, or `None` if `student.lora` cannot describe it, as with rsLoRA or per-layer ranks."""

    def attach(self, model: Any, family: Family) -> Any:
        """Insert the adapter's layers into `model`, and return the PEFT model around it.

        The adapter's values are loaded too, unless `model` is on the meta device.
        """
