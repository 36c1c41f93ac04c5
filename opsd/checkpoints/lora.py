"""A LoRA student's weights, saved as an adapter or merged into those of its base model."""

from pathlib import Path
from typing import Any

from safetensors.torch import load_file, save_file
from torch import Tensor

from opsd.checkpoints.json_files import edited_json
from opsd.models import PretrainedModel

# In transformers 4, these keep their layers one level down, in `vision_model`.
_FLATTENED_TOWERS = ("CLIPVisionModel", "SiglipVisionModel")


def save_adapter(model: Any, state: dict[str, Tensor], base: PretrainedModel, folder: Path) -> None:
    """Save the LoRA weights in `state` as a PEFT adapter that loads under both transformers 4 and 5."""
    model.active_peft_config.revision = base.revision
    # Left to decide about the embeddings, PEFT would read the base's config again, from the hub if need be.
    model.save_pretrained(folder, state_dict=state, save_embedding_layers=False)
    for name, module in model.get_base_model().named_modules():
        if type(module).__name__ in _FLATTENED_TOWERS:
            _nest_tower(folder, name.rpartition(".")[2])


def merged_state(model: Any, state: dict[str, Tensor]) -> dict[str, Tensor]:
    """Merge the LoRA weights in `state` into their base weights, and return the state dict of a plain model.

    `state` may cover only some of the model's layers. No tensor is changed in place, unlike in PEFT's own merge, since
    a teacher may share the base weights.
    """
    merged = dict(state)
    layer_names = [key.removesuffix(".lora_A.default.weight") for key in state if ".lora_A." in key]
    for name in layer_names:
        layer = model.get_submodule(name)
        down = state[f"{name}.lora_A.default.weight"]  # [r, in]
        up = state[f"{name}.lora_B.default.weight"]  # [out, r]
        if hasattr(layer, "parameter_name"):
            # MoE experts have one wrapper for each projection, nested, so the base weight's depth varies.
            suffix = f".{layer.parameter_name}"
            (base_key,) = (key for key in state if key.startswith(f"{name}.") and key.endswith(suffix))
            left, right = _expert_factors(layer, down, up)
            delta = left.float() @ right.float()  # shaped like the experts' stacked weight
        else:
            base_key = f"{name}.base_layer.weight"
            delta = up.float() @ down.float()  # [out, in]
            if layer.fan_in_fan_out:
                delta = delta.T
        base_dtype = merged[base_key].dtype
        merged[base_key] = (merged[base_key] + delta * layer.scaling["default"]).to(base_dtype)
    return without_adapters(merged)


def without_adapters(state: dict[str, Tensor]) -> dict[str, Tensor]:
    """Drop the LoRA weights from a state dict, and give the base weights the names that they have without PEFT."""
    return {name.replace(".base_layer", ""): tensor for name, tensor in state.items() if ".lora_" not in name}


def _expert_factors(layer: Any, down: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
    """Return the two batched factors whose product is the LoRA update of an MoE layer's experts.

    PEFT computes them from the layer's own weights, which may be sharded or untrained, so the values `down` and `up`
    are swapped in for the call.
    """
    down_weight = layer.lora_A["default"].weight
    up_weight = layer.lora_B["default"].weight
    original_down = down_weight.data
    original_up = up_weight.data
    try:
        down_weight.data = down
        up_weight.data = up
        return layer.get_delta_factors("default")[:2]
    finally:
        down_weight.data = original_down
        up_weight.data = original_up


def _nest_tower(folder: Path, tower: str) -> None:
    """Rename a saved adapter's vision tower weights to `TOWER.vision_model.*`, as transformers 4 expects.

    transformers 5 converts those older names of weights as it loads, but not the names in `target_modules`, so that
    list gets both forms.
    """

    def nested(name: str) -> str:
        return name.replace(f"{tower}.", f"{tower}.vision_model.")

    file = folder / "adapter_model.safetensors"
    renamed_weights = {nested(name): weight for name, weight in load_file(file).items()}
    save_file(renamed_weights, file, {"format": "pt"})
    with edited_json(folder / "adapter_config.json") as config:
        targets = set(config["target_modules"])
        nested_targets = {nested(target) for target in targets}
        config["target_modules"] = sorted(targets | nested_targets)
