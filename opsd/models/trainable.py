"""Decides which of the student's weights train: freezing, LoRA and activation checkpointing."""

from typing import Any

import torch
from torch import nn
from transformers.modeling_layers import GradientCheckpointingLayer

from opsd.config import LoraSettings, StudentSettings
from opsd.errors import UserError, nearest_hint
from opsd.models.families.base import Family


def freeze_parts(model: Any, family: Family, settings: StudentSettings) -> list[str]:
    """Under LoRA it freezes everything, and returns the layers that `add_lora` should adapt."""
    parts = family.parts(model)
    if parts.tower is not None and parts.projector is not None:
        parts.tower.requires_grad_("vision_tower" not in settings.freeze)
        parts.projector.requires_grad_("projector" not in settings.freeze)
        if "vision_tower" not in settings.freeze:
            _freeze_unread_weights(parts.tower, family)
    if settings.lora is None:
        return []
    targets = lora_targets(model, family, settings.lora)
    model.requires_grad_(False)
    return targets


def lora_targets(model: Any, family: Family, settings: LoraSettings) -> list[str]:
    """The linear layers of every part that is not frozen, or those of them that the settings name."""
    head = family.parts(model).head
    linear = [
        name
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear) and module is not head and module.weight.requires_grad
    ]
    if settings.target_modules is None:
        return linear
    suffixes = tuple(f".{target}" for target in settings.target_modules)
    for suffix in suffixes:
        if not any(f".{name}".endswith(suffix) for name in linear):
            hint = nearest_hint(suffix[1:], {name.rpartition(".")[2] for name in linear})
            raise UserError(f"student.lora.target_modules: no linear layer that trains is named {suffix[1:]}.{hint}")
    return [name for name in linear if f".{name}".endswith(suffixes)]


def add_lora(model: Any, targets: list[str], settings: LoraSettings) -> Any:
    """Puts adapters into `model`, and returns the PEFT model that saves them."""
    from peft import LoraConfig, get_peft_model  # slow to import

    config = LoraConfig(r=settings.r, lora_alpha=settings.alpha, target_modules=targets)
    # The engines keep float32 master weights, so adapters can have the model's dtype.
    return get_peft_model(model, config, autocast_adapter_dtype=False).eval()


def enable_activation_checkpointing(model: Any) -> None:
    model.activation_checkpointing_enable({"use_reentrant": False})
    model.disable_input_require_grads()  # only reentrant checkpointing needs it
    for module in model.modules():
        # A layer checkpoints only in training mode. Its children stay out of it, which keeps dropout off.
        if isinstance(module, GradientCheckpointingLayer):
            module.training = True


def _freeze_unread_weights(tower: nn.Module, family: Family) -> None:
    """A tower can have layers past the one that is read. They get no gradient, and DDP would wait for one."""
    weights = list(tower.parameters())
    blank = family.blank_image()
    output = tower(blank.tiles.to(weights[0].device, weights[0].dtype), images=[blank])
    for weight, gradient in zip(weights, torch.autograd.grad(output.sum(), weights, allow_unused=True), strict=True):
        weight.requires_grad_(gradient is not None)
