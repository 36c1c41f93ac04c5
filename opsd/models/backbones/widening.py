"""Lets a bfloat16 model compute in float32 for a while, without a float32 copy of all its weights."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

from opsd.distributed import placeholder
from opsd.models.families.base import Family
from opsd.models.layers.quantized_linear import quantized_layers, without_rounding
from opsd.models.streaming import WeightsByModule, streamed_units, weights_of


@contextmanager
def in_float32(family: Family, model: Any) -> Iterator[None]:
    """Make passes without gradient compute in float32. Afterwards each weight is the very tensor that it was.

    The decoder's matrices and the tower's layers are widened one module at a time, while that module computes. The
    rest, of which only the head is large, stays wide throughout. A model that is streamed must already be running.
    Layers of 8 bits stop rounding their inputs, which would hide a small fault as bfloat16 does.
    """
    tensors = (*model.parameters(), *model.buffers())
    originals = {tensor: tensor.data for tensor in tensors if tensor.dtype == torch.bfloat16}
    units = _units(family, model) if originals else {}

    def put_back(unit: nn.Module, *_: Any) -> None:
        for weight in units[unit]:
            weight.data = originals[weight]

    def widen(unit: nn.Module, *_: Any) -> None:
        for weight in units[unit]:
            weight.data = weight.data.float()

    def release(unit: nn.Module, *_: Any) -> None:
        for weight in units[unit]:
            weight.data = _wide_placeholder(weight)

    with ExitStack() as cleanup:
        cleanup.callback(_restore, originals)
        for layer in quantized_layers(model):
            cleanup.enter_context(without_rounding(layer))
        for tensor in originals.keys() - weights_of(units):
            tensor.data = tensor.data.float()
        for unit in units:
            # Models cast their inputs to a weight's dtype, so a weight must look wide even while it waits.
            release(unit)
            # A store's own hook runs between these two. It must find the weight as it left it, to fetch its values.
            cleanup.enter_context(unit.register_forward_pre_hook(put_back, prepend=True))
            cleanup.enter_context(unit.register_forward_pre_hook(widen))
            cleanup.enter_context(unit.register_forward_hook(release))
        yield


def _units(family: Family, model: Any) -> WeightsByModule:
    """Map each module that is widened on its own to its bfloat16 weights."""
    units = {
        unit: [weight for weight in weights if weight.dtype == torch.bfloat16]
        for unit, weights in streamed_units(family, model).items()
    }
    in_decoder = set(family.parts(model).decoder.parameters())
    for module in model.modules():
        if isinstance(module, GradientCheckpointingLayer) and in_decoder.isdisjoint(module.parameters()):
            units[module] = [weight for weight in module.parameters() if weight.dtype == torch.bfloat16]
    return units


def _wide_placeholder(weight: Tensor) -> Tensor:
    return placeholder(torch.empty(weight.shape, dtype=torch.float32, device="meta"), weight.device)


def _restore(originals: dict[Tensor, Tensor]) -> None:
    for tensor, values in originals.items():
        tensor.data = values
