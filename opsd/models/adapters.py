"""Puts LoRA adapters into a loaded model, to train or frozen, or merges them into its weights as those are read."""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn

from opsd.config import LoraSettings, StudentSettings
from opsd.models.loading.overlays import Reader
from opsd.models.loading.pretrained import PretrainedModel
from opsd.models.trainable import add_lora, freeze_parts


def lora_layers(model: nn.Module) -> dict[str, Any]:
    """Map the name of each adapted layer, or experts' weight, to PEFT's wrapper around it."""
    layers = {}
    for name, module in model.named_modules():
        if hasattr(module, "lora_A"):
            plain_name = name.replace(".base_layer", "")  # experts have one wrapper around another
            parameter = getattr(module, "parameter_name", None)
            layers[f"{plain_name}.{parameter}" if parameter else plain_name] = module
    return layers


def freeze_student(
    model: Any, student: PretrainedModel, settings: StudentSettings, saved: Collection[str] = ()
) -> list[str]:
    """Freeze what does not train, and return the layers whose adapters will. `saved` is as for `freeze_parts`."""
    if student.adapter and settings.lora is None:
        settings = settings.model_copy(update={"lora": LoraSettings()})
    return freeze_parts(model, student.family, settings, saved)


def adapt_student(model: Any, student: PretrainedModel, targets: list[str], settings: StudentSettings) -> Any:
    """Give the student the adapter that it came with, or a new one, or none. Return the model that saves it."""
    if student.adapter is None:
        return add_lora(model, targets, settings.lora) if settings.lora else model
    adapted = student.adapter.attach(model, student.family)
    for name, layer in lora_layers(model).items():
        layer.lora_A.requires_grad_(name in targets)
        layer.lora_B.requires_grad_(name in targets)
    return adapted


def attach_frozen(model: Any, pretrained: PretrainedModel) -> Any:
    """Give a model that does not train the adapter that it came with, if any. Return `model`, all of it frozen."""
    if pretrained.adapter:
        pretrained.adapter.attach(model, pretrained.family)
    return model.requires_grad_(False)


def merging_reader(adapted: Any, read: Reader) -> Reader:
    """Take the adapters out of a PEFT model, and return a reader that adds each to the weight that it adapted.

    PEFT's own merge needs every weight in memory at once.
    """
    layer_by_weight = {}
    for layer in lora_layers(adapted.get_base_model()).values():
        weight = getattr(layer.get_base_layer(), getattr(layer, "parameter_name", "weight"))
        layer_by_weight[weight] = layer
    model = adapted.unload()
    vars(model).pop("peft_config", None)
    model.requires_grad_(True)  # as a model is when it has just been loaded

    @torch.no_grad()
    def read_merged(weight: Tensor) -> Tensor:
        value = read(weight)
        if weight not in layer_by_weight:
            return value
        layer = layer_by_weight[weight]
        layer.lora_A.float()
        layer.lora_B.float()
        return (value.float() + layer.get_delta_weight("default")).to(value.dtype)

    return read_merged
