"""Training checkpoints as models: the weights that a run trained, applied to those that it began with."""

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
    WeightReader,
    add_lora,
    lora_layers,
    lora_targets,
    merging_reader,
)
from opsd.objectives import checkpoint_names


@dataclass(frozen=True)
class TrainingCheckpoint:
    """A checkpoint of opsd that is used as a model. It has only the weights that its run trained."""

    location: Location
    manifest: Manifest = field(compare=False)

    @classmethod
    def open(cls, location: Location) -> Self:
        """Read the manifest of the checkpoint at `location`."""
        return cls(location, read_manifest(Path(location.name)))

    @property
    def folder(self) -> Path:
        """The checkpoint's folder."""
        return Path(self.location.name)

    @property
    def base(self) -> str:
        """The name or path of the model that the run started from."""
        return self.manifest.run.base_model

    @property
    def base_revision(self) -> str | None:
        """The revision on the hub of the model that the run started from, or None for a local folder."""
        return self.manifest.run.base_revision

    @property
    def stop_ids(self) -> tuple[int, ...]:
        """The ids that ended the run's samples."""
        return self.manifest.run.stop_ids

    @property
    def quantization(self) -> Quantization | None:
        """The run's `student.quantization`."""
        return self.config.student.quantization

    @cached_property
    def config(self) -> Config:
        """The settings of its run."""
        return build_config(self.manifest.run.settings, {})

    @property
    def digest(self) -> str:
        """A digest of the trained weights, made from the sizes and checksums in the manifest."""
        seals = {name: self.manifest.files[file] for name, file in self._weight_files.items()}
        return hashlib.sha256(json.dumps(seals, sort_keys=True).encode()).hexdigest()

    def applied_to(self, base: PretrainedModel) -> PretrainedModel:
        """Return the student as it was at this checkpoint, given the model `base` that the run began with."""
        settings = self.config.student
        base = with_trained_adapter(base, settings)
        if base.adapter:
            return replace(base, adapter=ContinuedLora(self, base.adapter))
        if settings.lora:
            targets = self._adapted_layers(base, settings.lora)
            return replace(base, adapter=NewLora(self, targets, settings.lora))
        return replace(base, overlays=(*base.overlays, TrainedWeights(self)))

    def stored_names(self, model: Any, family: Family) -> dict[Tensor, str]:
        """Map each weight of `model` that the checkpoint has to its name there.

        Raise a `UserError` if a weight's file is damaged, or if the checkpoint has a weight that `model` lacks.
        """
        seals = [(file, self.manifest.files[file]) for file in self._weight_files.values()]
        verify_files(self.folder, seals)
        names = checkpoint_names(family, model)
        unknown = self._weight_files.keys() - set(names.values())
        if unknown:
            raise UserError(f"The checkpoint {self.folder} does not fit its base, which has no weight {min(unknown)}.")
        return {weight: name for weight, name in names.items() if name in self._weight_files}

    def read(self, name: str, weight: Tensor) -> Tensor:
        """Read the trained weight called `name` from the checkpoint, in the dtype and shape of `weight`."""
        return universal.read_state(self.folder, name, universal.MASTER).to(weight.dtype).view(weight.shape)

    def fill_adapters(self, model: Any, family: Family) -> None:
        """Copy the trained values into the LoRA weights of `model`, unless it is on the meta device."""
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
        """The path in the checkpoint of each trained weight's master copy, by the weight's name."""
        suffix = f"/{universal.MASTER}.pt"
        files = [file for file in self.manifest.files if file.endswith(suffix)]
        return {file.removeprefix("zero/").removesuffix(suffix): file for file in files}


@dataclass(frozen=True)
class TrainedWeights:
    """The checkpoint of a run without LoRA. Its weights replace the base's, and those that were frozen stay."""

    holder: TrainingCheckpoint

    def merged(self, model: Any, family: Family, read: WeightReader) -> WeightReader:
        """Wrap `read`, which loads one of `model`'s base weights, so that trained ones come from the checkpoint."""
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
        """The names of the layers that have an adapter."""
        return frozenset(self.targets)

    @property
    def rank_and_alpha(self) -> tuple[int, float]:
        """The adapter's LoRA rank and alpha."""
        return self.settings.r, self.settings.alpha

    def attach(self, model: Any, family: Family) -> Any:
        """Add LoRA layers to the transformers `model`, fill them from the checkpoint, and return the PEFT model."""
        adapted = add_lora(model, list(self.targets), self.settings)
        self.holder.fill_adapters(model, family)
        return adapted

    def merged(self, model: Any, family: Family, read: WeightReader) -> WeightReader:
        """Wrap `read`, which loads one of `model`'s weights, to return that weight with the adapter merged in."""
        return merging_reader(self.attach(model, family), read)


@dataclass(frozen=True)
class ContinuedLora:
    """The checkpoint of a run that went on training the adapter `start`. Layers that were frozen keep its values."""

    holder: TrainingCheckpoint
    start: Lora

    @property
    def layers(self) -> frozenset[str]:
        """The names of the layers that have an adapter."""
        return self.start.layers

    @property
    def rank_and_alpha(self) -> tuple[int, float] | None:
        """The adapter's LoRA rank and alpha, or None if one pair does not describe it."""
        return self.start.rank_and_alpha

    def attach(self, model: Any, family: Family) -> Any:
        """Attach the starting adapter to `model`, overwrite its trained weights, and return the PEFT model."""
        adapted = self.start.attach(model, family)
        self.holder.fill_adapters(model, family)
        return adapted

    def merged(self, model: Any, family: Family, read: WeightReader) -> WeightReader:
        """Wrap `read`, which loads one of `model`'s weights, to return that weight with the adapter merged in."""
        return merging_reader(self.attach(model, family), read)
