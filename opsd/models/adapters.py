"""Attaching LoRA adapters to a loaded model, trainable or frozen, and merging them into weights as those are read."""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn

from opsd.config import LoraSettings, StudentSettings
from opsd.models.loading.overlays import WeightReader
from opsd.models.loading.pretrained import PretrainedModel
from opsd.models.trainable import add_lora, freeze_parts


def lora_layers(model: nn.Module) -> dict[str, Any]:
    """Map the name of each linear layer or expert weight that has a LoRA adapter to PEFT's wrapper around it."""
    layers = {}
    for name, module in model.named_modules():
        if not hasattr(module, "lora_A"):
            continue
        # A module of experts has one wrapper for each adapted weight, nested one inside another.
        target_name = name.replace(".base_layer", "")
        parameter_name = getattr(module, "parameter_name", None)
        if parameter_name:
            target_name = f"{target_name}.{parameter_name}"
        layers[target_name] = module
    return layers


def freeze_student(
    model: Any, student: PretrainedModel, settings: StudentSettings, checkpoint_files: Collection[str] = ()
) -> list[str]:
    """Freeze the student's weights that do not train, and return the names of the layers whose LoRA adapters will.

    This is `freeze_parts`, except that a student that came with an adapter uses LoRA even if `student.lora` is unset.
    """
    if student.adapter and settings.lora is None:
        settings = settings.model_copy(update={"lora": LoraSettings()})
    return freeze_parts(model, student.family, settings, checkpoint_files)


def adapt_student(model: Any, student: PretrainedModel, targets: list[str], settings: StudentSettings) -> Any:
    """Attach the adapter that the student came with, or else a new LoRA adapter if the settings ask for one.

    Only the adapters of the layers named in `targets` are trainable.

    Returns:
        The object through which the student is saved: the PEFT model, or `model` itself if there is no adapter.
    """
    if student.adapter is None:
        return add_lora(model, targets, settings.lora) if settings.lora else model
    peft_model = student.adapter.attach(model, student.family)
    for name, layer in lora_layers(model).items():
        is_trainable = name in targets
        layer.lora_A.requires_grad_(is_trainable)
        layer.lora_B.requires_grad_(is_trainable)
    return peft_model


def attach_frozen(model: Any, pretrained: PretrainedModel) -> Any:
    """Attach the adapter that a model came with, if any, and return `model` with all of its weights frozen."""
    if pretrained.adapter:
        pretrained.adapter.attach(model, pretrained.family)
    return model.requires_grad_(False)


def merging_reader(peft_model: Any, read: WeightReader) -> WeightReader:
    """Remove the LoRA layers from a PEFT model, and wrap `read` so that it adds each adapter to the weight it adapted.

    This merges one weight at a time, in float32. PEFT's own merge needs every weight in memory at once.
    """
    layer_by_weight = {}
    for layer in lora_layers(peft_model.get_base_model()).values():
        parameter_name = getattr(layer, "parameter_name", "weight")
        weight = getattr(layer.get_base_layer(), parameter_name)
        layer_by_weight[weight] = layer

    model = peft_model.unload()
    vars(model).pop("peft_config", None)
    model.requires_grad_(True)  # as in a model that has just been loaded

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
