"""Preparing the student for training: freezing weights, adding LoRA, and enabling activation checkpointing."""

import re
from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.pytorch_utils import Conv1D

from opsd.config import LoraSettings, StudentSettings
from opsd.errors import UserError, as_user_error, did_you_mean
from opsd.models.expert_lora import expert_weights, simplify_expert_adapters
from opsd.models.families.base import Family
from opsd.models.layers.quantized_linear import QuantizedLayer

# Subclasses of `nn.Linear` with these names compute something else, to which an adapter's output cannot be added.
_LINEAR_IN_NAME_ONLY = re.compile("Router|Grouped")


def freeze_parts(
    model: Any, family: Family, settings: StudentSettings, checkpoint_files: Collection[str] = ()
) -> list[str]:
    """Freeze the weights that do not train, and return the names of the layers that `add_lora` should adapt.

    With LoRA, every weight is frozen. Without it, only the parts in `settings.freeze` and the weights that get no
    gradient are, and the result is empty.

    Args:
        model: The student's transformers model, which is changed in place.
        family: The student's family.
        settings: The `student` section of the config.
        checkpoint_files: The file names in the checkpoint that will be loaded into the model, if there is one.
    """
    parts = family.parts(model)
    used_weights: set[nn.Parameter] = set()
    for part in (parts.tower, parts.projector, parts.decoder, parts.head):
        if part is not None:
            used_weights.update(part.parameters())
    for weight in set(model.parameters()) - used_weights:  # such as those of an audio tower
        weight.requires_grad_(False)

    if parts.tower is not None and parts.projector is not None:
        trains_tower = "vision_tower" not in settings.freeze
        parts.tower.requires_grad_(trains_tower)
        parts.projector.requires_grad_("projector" not in settings.freeze)
        if trains_tower:
            # A tower can have layers after the one whose output is used. DDP would wait forever for their gradients.
            for weight in family.unused_tower_weights(parts.tower):
                weight.requires_grad_(False)

    if settings.lora is None:
        return []
    targets = lora_targets(model, family, settings.lora)
    has_expert_adapters = any("experts.lora_" in name for name in checkpoint_files)
    if checkpoint_files and not has_expert_adapters:  # version 0.1.0 adapted no experts
        experts = expert_weights(model)
        targets = [name for name in targets if name not in experts]
    model.requires_grad_(False)
    return targets


def lora_targets(model: Any, family: Family, settings: LoraSettings) -> list[str]:
    """Return the names of the linear layers and expert weights that should get a LoRA adapter.

    They are all that are not frozen, except the LM head, or those of them that `settings.target_modules` names.

    Raises:
        UserError: If an entry of `target_modules` matches none of them.
    """
    head = family.parts(model).head
    candidates = [name for name, module in model.named_modules() if module is not head and _accepts_lora(module)]
    candidates += [name for name, weight in expert_weights(model).items() if weight.requires_grad]
    if settings.target_modules is None:
        return candidates

    # The leading dots make a target match only whole components of a name.
    for target in settings.target_modules:
        if not any(f".{name}".endswith(f".{target}") for name in candidates):
            last_components = {name.rpartition(".")[2] for name in candidates}
            hint = did_you_mean(target, last_components)
            raise UserError(f"student.lora.target_modules: no linear layer that trains is named {target}.{hint}")
    suffixes = tuple(f".{target}" for target in settings.target_modules)
    return [name for name in candidates if f".{name}".endswith(suffixes)]


def _accepts_lora(module: Any) -> bool:
    """Return whether a module is a true linear layer that is either quantized or not frozen."""
    if not isinstance(module, nn.Linear | Conv1D):
        return False
    if not (isinstance(module, QuantizedLayer) or module.weight.requires_grad):
        return False
    return not _LINEAR_IN_NAME_ONLY.search(type(module).__name__)


def add_lora(model: Any, targets: list[str], settings: LoraSettings) -> Any:
    """Add new LoRA adapters to the layers and expert weights of `model` in `targets`, and return the PEFT model."""
    from peft import LoraConfig, get_peft_model  # slow to import

    experts = expert_weights(model)
    target_modules = [name for name in targets if name not in experts]
    target_parameters = [name for name in targets if name in experts]
    # GPT-2's layers store the transpose. PEFT detects that for each layer too, but warns if the config disagrees.
    is_transposed = any(isinstance(model.get_submodule(name), Conv1D) for name in target_modules)
    config = LoraConfig(
        r=settings.r,
        lora_alpha=settings.alpha,
        target_modules=target_modules,
        target_parameters=target_parameters or None,
        fan_in_fan_out=is_transposed,
    )
    with as_user_error("student.lora", ValueError):
        # The training engines keep float32 master weights, so adapters can have the model's dtype.
        peft_model = get_peft_model(model, config, autocast_adapter_dtype=False).eval()

    if experts:
        simplify_expert_adapters(model)
        # PEFT shortens a long list to suffixes such as up_proj, which would match the experts when the adapter loads.
        peft_model.active_peft_config.target_modules = set(target_modules)
    return peft_model


def enable_activation_checkpointing(model: Any) -> None:
    """Turn on non-reentrant activation checkpointing for a model that stays in evaluation mode, without dropout."""
    with as_user_error("train.activation_checkpointing", ValueError):
        model.activation_checkpointing_enable({"use_reentrant": False})
    model.disable_input_require_grads()  # only reentrant checkpointing needs it
    for module in model.modules():
        if isinstance(module, GradientCheckpointingLayer):
            # transformers checkpoints a layer only if its `training` flag is set. The hook sets the flag, and the
            # checkpointing function clears it again before the layer computes anything, which keeps dropout off.
            module.register_forward_pre_hook(_enter_training_mode)
            module._gradient_checkpointing_func = partial(_checkpoint_in_evaluation_mode, module)


def _enter_training_mode(layer: nn.Module, _: Any) -> None:
    """Set a layer's `training` flag if gradients are enabled, so that transformers checkpoints the coming forward."""
    layer.training = torch.is_grad_enabled()


def _checkpoint_in_evaluation_mode(layer: nn.Module, forward: Callable[..., Any], *arguments: Any) -> Any:
    """Clear a layer's `training` flag, which keeps dropout off, and run `forward` with activation checkpointing."""
    layer.training = False
    return checkpoint(forward, *arguments, use_reentrant=False)
