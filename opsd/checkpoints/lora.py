"""A LoRA student's weights, as an adapter or merged into its base's."""

from pathlib import Path
from typing import Any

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
    """Turns the `state` of some layers of a model with adapters into that of a plain one.

    PEFT's own merge works in place, on weights that the teacher may share.
    """
    merged = dict(state)
    for name in (key.removesuffix(".lora_A.default.weight") for key in state if ".lora_A." in key):
        layer, (down, up) = model.get_submodule(name), (state[f"{name}.lora_{half}.default.weight"] for half in "AB")
        if hasattr(layer, "parameter_name"):  # experts have one wrapper around another, for each projection
            (key,) = (key for key in state if key.startswith(f"{name}.") and key.endswith(f".{layer.parameter_name}"))
            left, right = _expert_factors(layer, down, up)
            change = left.float() @ right.float()
        else:
            key, change = f"{name}.base_layer.weight", up.float() @ down.float()
            change = change.T if layer.fan_in_fan_out else change
        merged[key] = (merged[key] + change * layer.scaling["default"]).to(merged[key].dtype)
    return without_adapters(merged)


def without_adapters(state: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name.replace(".base_layer", ""): tensor for name, tensor in state.items() if ".lora_" not in name}


def _expert_factors(layer: Any, down: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
    """PEFT reads them from the layer's own weights, which may be partitioned or untrained."""
    weights = layer.lora_A["default"].weight, layer.lora_B["default"].weight
    held = [weight.data for weight in weights]
    try:
        weights[0].data, weights[1].data = down, up
        return layer.get_delta_factors("default")[:2]
    finally:
        weights[0].data, weights[1].data = held


def _nest_tower(folder: Path, tower: str) -> None:
    """transformers 5 converts the older names of weights as it loads, but not those of targets, so both are listed."""

    def nested(name: str) -> str:
        return name.replace(f"{tower}.", f"{tower}.vision_model.")

    file = folder / "adapter_model.safetensors"
    save_file({nested(name): weight for name, weight in load_file(file).items()}, file, {"format": "pt"})
    with edited_json(folder / "adapter_config.json") as config:
        config["target_modules"] = sorted({*config["target_modules"], *map(nested, config["target_modules"])})
