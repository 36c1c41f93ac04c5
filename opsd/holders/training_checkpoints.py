"""A training checkpoint as a model: the weights that it trained, over those that its run began with."""

import hashlib
import json
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from opsd.checkpoints import Manifest, read_manifest, verify_files
from opsd.config import Config, LoraSettings, Quantization, build_config
from opsd.distributed import universal
from opsd.errors import UserError
from opsd.holders.students import with_trained_adapter
from opsd.models import (
    Family,
    Location,
    Lora,
    PretrainedModel,
    Reader,
    add_lora,
    lora_layers,
    lora_targets,
    merging_reader,
)
from opsd.objectives import checkpoint_names


@dataclass(frozen=True)
class TrainingCheckpoint:
    """A checkpoint's folder."""

    location: Location
    manifest: Manifest = field(compare=False)

    @classmethod
    def open(cls, location: Location) -> Self:
        return cls(location, read_manifest(Path(location.name)))

    @property
    def folder(self) -> Path:
        return Path(self.location.name)

    @property
    def base(self) -> str:
        return self.manifest.run.base_model

    @property
    def base_revision(self) -> str | None:
        return self.manifest.run.base_revision

    @property
    def stop_ids(self) -> tuple[int, ...]:
        return self.manifest.run.stop_ids

    @property
    def quantization(self) -> Quantization | None:
        return self.config.student.quantization

    @cached_property
    def config(self) -> Config:
        """The settings of its run."""
        return build_config(self.manifest.run.settings, {})

    @property
    def digest(self) -> str:
        seals = {name: self.manifest.files[file] for name, file in self._weight_files.items()}
        return hashlib.sha256(json.dumps(seals, sort_keys=True).encode()).hexdigest()

    def laid_over(self, base: PretrainedModel) -> PretrainedModel:
        """Return the student that the run began with, `base`, as it was at this checkpoint."""
        settings = self.config.student
        base = with_trained_adapter(base, settings)
        if base.adapter:
            return replace(base, adapter=ContinuedLora(self, base.adapter))
        if settings.lora:
            return replace(base, adapter=NewLora(self, self._adapted_layers(base, settings.lora), settings.lora))
        return replace(base, overlays=(*base.overlays, TrainedWeights(self)))

    def stored_names(self, model: Any, family: Family) -> dict[Tensor, str]:
        """Map each weight of `model` that the checkpoint holds to its name there, after checking the files."""
        verify_files(self.folder, [(file, self.manifest.files[file]) for file in self._weight_files.values()])
        names = checkpoint_names(family, model)
        if foreign := self._weight_files.keys() - set(names.values()):
            raise UserError(f"The checkpoint {self.folder} does not fit its base, which has no weight {min(foreign)}.")
        return {weight: name for weight, name in names.items() if name in self._weight_files}

    def read(self, name: str, weight: Tensor) -> Tensor:
        """Return the trained values of `weight`."""
        return universal.read_state(self.folder, name, universal.MASTER).to(weight.dtype).view(weight.shape)

    def fill_adapters(self, model: Any, family: Family) -> None:
        """Give the adapters in `model` their trained values. A skeleton takes none."""
        if model.device.type == "meta":
            return
        for weight, name in self.stored_names(model, family).items():
            weight.detach().copy_(self.read(name, weight))

    def _adapted_layers(self, base: PretrainedModel, settings: LoraSettings) -> tuple[str, ...]:
        """Return the layers for which the checkpoint holds an adapter, among all that its run could have adapted."""
        skeleton = base.skeleton(torch.float32)
        add_lora(skeleton, lora_targets(skeleton, base.family, settings), settings)
        names = checkpoint_names(base.family, skeleton)
        stored_factors = {weight for weight, name in names.items() if name in self._weight_files}
        layers = lora_layers(skeleton)
        return tuple(name for name, layer in layers.items() if layer.lora_A["default"].weight in stored_factors)

    @cached_property
    def _weight_files(self) -> dict[str, str]:
        suffix = f"/{universal.MASTER}.pt"
        files = [file for file in self.manifest.files if file.endswith(suffix)]
        return {file.removeprefix("zero/").removesuffix(suffix): file for file in files}


@dataclass(frozen=True)
class TrainedWeights:
    """The checkpoint of a run without LoRA. Its weights replace the base's, and those that were frozen stay."""

    holder: TrainingCheckpoint

    def merged(self, model: Any, family: Family, read: Reader) -> Reader:
        names = self.holder.stored_names(model, family)

        def read_trained(weight: Tensor) -> Tensor:
            return self.holder.read(names[weight], weight) if weight in names else read(weight)

        return read_trained


@dataclass(frozen=True)
class NewLora:
    """The checkpoint of a run that made its own adapter."""

    holder: TrainingCheckpoint
    targets: tuple[str, ...]
    settings: LoraSettings = field(compare=False)

    @property
    def layers(self) -> frozenset[str]:
        return frozenset(self.targets)

    @property
    def rank_and_alpha(self) -> tuple[int, float]:
        return self.settings.r, self.settings.alpha

    def attach(self, model: Any, family: Family) -> Any:
        adapted = add_lora(model, list(self.targets), self.settings)
        self.holder.fill_adapters(model, family)
        return adapted

    def merged(self, model: Any, family: Family, read: Reader) -> Reader:
        return merging_reader(self.attach(model, family), read)


@dataclass(frozen=True)
class ContinuedLora:
    """The checkpoint of a run that went on training the adapter `start`. Layers that were frozen keep its values."""

    holder: TrainingCheckpoint
    start: Lora

    @property
    def layers(self) -> frozenset[str]:
        return self.start.layers

    @property
    def rank_and_alpha(self) -> tuple[int, float] | None:
        return self.start.rank_and_alpha

    def attach(self, model: Any, family: Family) -> Any:
        adapted = self.start.attach(model, family)
        self.holder.fill_adapters(model, family)
        return adapted

    def merged(self, model: Any, family: Family, read: Reader) -> Reader:
        return merging_reader(self.attach(model, family), read)
