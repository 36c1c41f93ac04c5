"""Decides which of the student's weights train: freezing, LoRA and activation checkpointing."""

from typing import Any

from torch import nn
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.pytorch_utils import Conv1D

from opsd.config import LoraSettings, StudentSettings
from opsd.errors import UserError, as_user_error, nearest_hint
from opsd.models.expert_lora import expert_weights, simplify_expert_adapters
from opsd.models.families.base import Family


def freeze_parts(model: Any, family: Family, settings: StudentSettings) -> list[str]:
    """Under LoRA it freezes everything, and returns the layers that `add_lora` should adapt."""
    parts = family.parts(model)
    in_parts = {weight for part in vars(parts).values() if part is not None for weight in part.parameters()}
    for weight in set(model.parameters()) - in_parts:  # such as a tower for sound
        weight.requires_grad_(False)
    if parts.tower is not None and parts.projector is not None:
        parts.tower.requires_grad_("vision_tower" not in settings.freeze)
        parts.projector.requires_grad_("projector" not in settings.freeze)
        if "vision_tower" not in settings.freeze:
            # A tower can have layers past the one that is read. They get no gradient, and DDP would wait for one.
            for weight in family.unread_weights(parts.tower):
                weight.requires_grad_(False)
    if settings.lora is None:
        return []
    targets = lora_targets(model, family, settings.lora)
    model.requires_grad_(False)
    return targets


def lora_targets(model: Any, family: Family, settings: LoraSettings) -> list[str]:
    """The linear layers and the experts of every part that is not frozen, or those of them that the settings name."""
    head = family.parts(model).head
    linear = [
        name
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear | Conv1D) and module is not head and module.weight.requires_grad
    ]
    linear += [name for name, weight in expert_weights(model).items() if weight.requires_grad]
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

    experts = expert_weights(model)
    modules, weights = ([name for name in targets if (name in experts) == wanted] for wanted in (False, True))
    config = LoraConfig(
        r=settings.r, lora_alpha=settings.alpha, target_modules=modules, target_parameters=weights or None
    )
    # The engines keep float32 master weights, so adapters can have the model's dtype.
    adapted = get_peft_model(model, config, autocast_adapter_dtype=False).eval()
    simplify_expert_adapters(model)
    return adapted


def enable_activation_checkpointing(model: Any) -> None:
    with as_user_error("train.activation_checkpointing", ValueError):
        model.activation_checkpointing_enable({"use_reentrant": False})
    model.disable_input_require_grads()  # only reentrant checkpointing needs it
    for module in model.modules():
        # A layer checkpoints only in training mode. Its children stay out of it, which keeps dropout off.
        if isinstance(module, GradientCheckpointingLayer):
            module.training = True
