"""Runs a model whose large weights are in a store: each module has its own only while it computes."""

from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

from opsd.distributed import WeightStore
from opsd.models.families.base import Family
from opsd.models.layers.quantized_linear import quantized_layers

Units = dict[nn.Module, list[nn.Parameter]]


def streamed_units(family: Family, model: Any) -> Units:
    """The decoder's matrices, by the module that reads them. Towers, the head and vectors always stay whole.

    In a family of ours that is a single projection. In any other, only a layer is sure to read no weight from outside.
    """
    parts = family.parts(model)
    large = {weight for weight in parts.decoder.parameters() if weight.ndim > 1 and weight.dtype == model.dtype}
    large -= set(parts.head.parameters())
    large |= {layer.packed for layer in quantized_layers(model)}
    kinds = nn.Linear | nn.Embedding if family.capabilities.runs_parts else GradientCheckpointingLayer

    def units_in(module: nn.Module) -> Iterator[nn.Module]:
        for name, child in module.named_children():
            is_unit = isinstance(child, kinds) or name == "experts" or hasattr(child, "base_layer")  # PEFT's wrapper
            yield from [child] if is_unit else units_in(child)

    units = {unit: [weight for weight in unit.parameters() if weight in large] for unit in units_in(model)}
    return {unit: weights for unit, weights in units.items() if weights}


def weights_of(units: Units) -> set[Tensor]:
    return {weight for weights in units.values() for weight in weights}


def stream(units: Units, store: WeightStore) -> ExitStack:
    """Lets the model make passes without gradient, until the result is closed."""
    waiting, hooks = {weight: weight.data for weight in weights_of(units) if weight in store}, ExitStack()

    def fetch(unit: nn.Module, *_: Any) -> None:
        for weight in filter(waiting.__contains__, units[unit]):
            weight.data = store.whole(weight)

    def release(unit: nn.Module, *_: Any) -> None:
        for weight in filter(waiting.__contains__, units[unit]):
            weight.data = waiting[weight]

    for unit in units if waiting else ():
        hooks.enter_context(unit.register_forward_pre_hook(fetch))
        hooks.enter_context(unit.register_forward_hook(release))
        hooks.callback(release, unit)  # after an error inside it
    return hooks


def is_streamed(module: nn.Module) -> bool:
    """Whether any weight is now a placeholder, or one that ZeRO-3 has emptied."""
    return any(not weight.numel() or (weight.ndim > 1 and not any(weight.stride())) for weight in module.parameters())
