"""Running a bfloat16 model in float32 for a while, without a float32 copy of all its weights."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

from opsd.distributed import placeholder
from opsd.models.families.base import Family
from opsd.models.layers.quantized_linear import quantized_layers, without_rounding
from opsd.models.streaming import WeightsByModule, streamed_units, weights_of_units


@contextmanager
def in_float32(family: Family, model: Any) -> Iterator[None]:
    """Temporarily make a model's forward passes without gradient compute in float32, with little extra memory.

    The decoder's matrices and the vision tower's layers are upcast one module at a time, during that module's forward.
    All other tensors, of which only the LM head is large, stay upcast throughout. 8-bit layers stop rounding their
    inputs, which would hide a small error just as bfloat16 does. Afterwards, every weight has its original storage.

    If the model's weights are streamed, `stream_weights` must already be active.
    """
    tensors = (*model.parameters(), *model.buffers())
    originals = {tensor: tensor.data for tensor in tensors if tensor.dtype == torch.bfloat16}
    units = _modules_to_upcast_lazily(family, model) if originals else {}

    def restore_unit(unit: nn.Module, *_: Any) -> None:
        for weight in units[unit]:
            weight.data = originals[weight]

    def upcast_unit(unit: nn.Module, *_: Any) -> None:
        for weight in units[unit]:
            weight.data = weight.data.float()

    def release_unit(unit: nn.Module, *_: Any) -> None:
        for weight in units[unit]:
            weight.data = _float32_placeholder(weight)

    with ExitStack() as cleanup:
        cleanup.callback(_restore_data, originals)
        for layer in quantized_layers(model):
            cleanup.enter_context(without_rounding(layer))
        for tensor in originals.keys() - weights_of_units(units):
            tensor.data = tensor.data.float()

        for unit in units:
            # Models cast their inputs to a weight's dtype, so a weight must look like float32 even between forwards.
            release_unit(unit)
            # The hook of `stream_weights` runs between these two pre-hooks. It needs the weight's original data back
            # to fetch the values, which are then upcast.
            cleanup.enter_context(unit.register_forward_pre_hook(restore_unit, prepend=True))
            cleanup.enter_context(unit.register_forward_pre_hook(upcast_unit))
            cleanup.enter_context(unit.register_forward_hook(release_unit))
        yield


def _modules_to_upcast_lazily(family: Family, model: Any) -> WeightsByModule:
    """Map each module that is upcast to float32 only during its own forward to its bfloat16 weights.

    They are the decoder's units of streaming, and the layers outside the decoder, such as the vision tower's.
    """
    units: WeightsByModule = {}
    for module, weights in streamed_units(family, model).items():
        units[module] = [weight for weight in weights if weight.dtype == torch.bfloat16]

    decoder_weights = set(family.parts(model).decoder.parameters())
    for module in model.modules():
        if isinstance(module, GradientCheckpointingLayer) and decoder_weights.isdisjoint(module.parameters()):
            units[module] = [weight for weight in module.parameters() if weight.dtype == torch.bfloat16]
    return units


def _float32_placeholder(weight: Tensor) -> Tensor:
    """Return a float32 tensor with the shape and device of `weight` that takes no memory."""
    like = torch.empty(weight.shape, dtype=torch.float32, device="meta")
    return placeholder(like, weight.device)


def _restore_data(originals: dict[Tensor, Tensor]) -> None:
    """Point each parameter or buffer back at its original data."""
    for tensor, data in originals.items():
        tensor.data = data
