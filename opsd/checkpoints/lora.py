"""A LoRA student's weights, as an adapter or merged into its base's."""

from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from opsd.checkpoints.json_files import edited_json
from opsd.models import PretrainedModel

# In transformers 4, these keep their layers one level down, in `vision_model`.
_FLATTENED_TOWERS = ("CLIPVisionModel", "SiglipVisionModel")


def save_adapter(model: Any, state: dict[str, Tensor], base: PretrainedModel, folder: Path) -> None:
    model.active_peft_config.revision = base.revision
    # Left to decide about the embeddings, PEFT would read the base's config again, from the hub if need be.
    model.save_pretrained(folder, state_dict=state, save_embedding_layers=False)
    for name, module in model.get_base_model().named_modules():
        if type(module).__name__ in _FLATTENED_TOWERS:
            _nest_tower(folder, name.rpartition(".")[2])


def merged_state(model: Any, state: dict[str, Tensor]) -> dict[str, Tensor]:
    """Turns the `state` of a model with adapters into that of a plain one.

    PEFT's own merge works in place, on weights that the teacher may share.
    """
    from peft.tuners.lora import LoraLayer, ParamWrapper  # slow to import

    merged, names = dict(state), {weight: name for name, weight in model.named_parameters()}
    for name, layer in model.named_modules():
        if isinstance(layer, LoraLayer):
            down, up = (merged.pop(f"{name}.lora_{half}.default.weight").float() for half in "AB")
            if isinstance(layer, ParamWrapper):  # experts have one of these around another, for each projection
                with torch.no_grad():
                    left, right, _ = layer.get_delta_factors("default")
                    key, change = names[layer.get_param()], (left.float() @ right.float()).to(up.device)
            else:
                key, change = f"{name}.base_layer.weight", (up @ down).T if layer.fan_in_fan_out else up @ down
            merged[key] = (merged[key].to(up.device) + change * layer.scaling["default"]).to(merged[key].dtype)
    return {name.replace(".base_layer", ""): tensor for name, tensor in merged.items()}


def _nest_tower(folder: Path, tower: str) -> None:
    """transformers 5 converts the older names of weights as it loads, but not those of targets, so both are listed."""

    def nested(name: str) -> str:
        return name.replace(f"{tower}.", f"{tower}.vision_model.")

    file = folder / "adapter_model.safetensors"
    save_file({nested(name): weight for name, weight in load_file(file).items()}, file, {"format": "pt"})
    with edited_json(folder / "adapter_config.json") as config:
        config["target_modules"] = sorted({*config["target_modules"], *map(nested, config["target_modules"])})
