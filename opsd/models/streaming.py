"""Weight streaming: running a model whose large weights are offloaded or sharded in a `WeightStore`.

The model is divided into units. A unit is a module whose weights are fetched just before its forward, and replaced
with placeholders again after it.
"""

from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

from opsd.distributed import WeightStore
from opsd.models.families.base import Family
from opsd.models.layers.quantized_linear import quantized_layers

WeightsByModule = dict[nn.Module, list[nn.Parameter]]


def streamed_units(family: Family, model: Any) -> WeightsByModule:
    """Group the decoder's weight matrices by the module whose forward needs them, which is the unit of streaming.

    The vision tower, the LM head and one-dimensional weights are never streamed. On the packed path, a unit is a single
    projection. On the plain path it is a decoder layer, the smallest module that is sure to use no weight from outside.
    """
    parts = family.parts(model)
    matrices = {weight for weight in parts.decoder.parameters() if weight.ndim > 1 and weight.dtype == model.dtype}
    matrices -= set(parts.head.parameters())
    matrices |= {layer.packed for layer in quantized_layers(model)}
    unit_types = (nn.Linear, nn.Embedding) if family.capabilities.runs_parts else (GradientCheckpointingLayer,)

    units: WeightsByModule = {}
    for unit in _find_units(model, unit_types):
        weights = [weight for weight in unit.parameters() if weight in matrices]
        if weights:
            units[unit] = weights
    return units


def _find_units(module: nn.Module, unit_types: tuple[type[nn.Module], ...]) -> Iterator[nn.Module]:
    """Yield the outermost submodules that are of `unit_types`, MoE experts, or PEFT's wrapper around a layer."""
    for name, child in module.named_children():
        if isinstance(child, unit_types) or name == "experts" or hasattr(child, "base_layer"):
            yield child
        else:
            yield from _find_units(child, unit_types)


def weights_of_units(units: WeightsByModule) -> set[Tensor]:
    """Return the weights of all streamed modules as one set."""
    return {weight for weights in units.values() for weight in weights}


def stream_weights(units: WeightsByModule, store: WeightStore) -> ExitStack:
    """Install hooks that fetch each module's weights from `store` before its forward, and release them after it.

    This supports only forward passes without gradient. Closing the returned stack removes the hooks.
    """
    placeholders = {weight: weight.data for weight in weights_of_units(units) if weight in store}
    hooks = ExitStack()
    if not placeholders:
        return hooks

    def fetch(unit: nn.Module, *_: Any) -> None:
        for weight in units[unit]:
            if weight in placeholders:
                weight.data = store.whole(weight)

    def release(unit: nn.Module, *_: Any) -> None:
        for weight in units[unit]:
            if weight in placeholders:
                weight.data = placeholders[weight]

    for unit in units:
        hooks.enter_context(unit.register_forward_pre_hook(fetch))
        hooks.enter_context(unit.register_forward_hook(release))
        hooks.callback(release, unit)  # in case its forward raises, which skips the hook
    return hooks


def is_streamed(module: nn.Module) -> bool:
    """Return whether any weight of `module` is currently absent from the device, being offloaded or sharded."""
    for weight in module.parameters():
        if weight.numel() == 0:  # ZeRO-3 has emptied it
            return True
        if weight.ndim > 1 and not any(weight.stride()):  # a placeholder, which is one expanded scalar
            return True
    return False
