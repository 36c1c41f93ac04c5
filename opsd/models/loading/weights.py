"""Loading, copying, comparing and fingerprinting a model's weights, which a `WeightStore` may offload or shard."""

import copy
import hashlib
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from opsd.distributed import WeightStore, placeholder
from opsd.models.families.base import Family
from opsd.models.layers.cpu_matmul import speed_up_linear_layers
from opsd.models.loading.pretrained import PretrainedModel
from opsd.models.loading.quantizing import Quantizer, check_nothing_is_merged, is_quantized
from opsd.models.loading.weight_files import open_lazily
from opsd.models.streaming import streamed_units, weights_of_units

# About this many elements of each weight enter its fingerprint. Hashing all of a 7B teacher would slow every start.
_SAMPLED_ELEMENTS = 1024


def load_into(store: WeightStore, pretrained: PretrainedModel, dtype: torch.dtype) -> tuple[Any, str]:
    """Load a model with its overlays merged in, quantize it if requested, and put its large weights into `store`.

    Weights are processed one at a time, so of those that are offloaded, sharded or quantized, only one is ever in
    memory at full size.

    Returns:
        The model, and the fingerprint of its weights before any quantization.
    """
    if not (store.streams or pretrained.overlays or is_quantized(pretrained)):
        model = pretrained.load_model(dtype, store.device)
        return model, weights_fingerprint(model)

    check_nothing_is_merged(pretrained)
    model, read = open_lazily(pretrained, dtype)
    streamed_weights = weights_of_units(streamed_units(pretrained.family, model)) if store.streams else set()
    quantizer = Quantizer(model, pretrained, store.device)

    digests = []
    for original in list(model.parameters()):
        value = read(original)
        digests.append(_sampled_digest(value))
        weight, value = quantizer.convert(original, value)
        if original in streamed_weights:
            store.put(weight, value)
        else:
            weight.data = value.to(store.device)
        del value  # free it before the next weight is read

    speed_up_linear_layers(model.to(store.device))
    return model, _combine_digests(digests)


def frozen_copy(model: Any, family: Family, source: WeightStore, store: WeightStore) -> Any:
    """Return a frozen snapshot of `model` with its current weights.

    Trainable weights are copied. Frozen weights never change, so they share memory with the original where possible.

    Args:
        model: The model to copy.
        family: The model's family.
        source: The store that has the weights of `model`.
        store: The store that receives the large weights of the copy.
    """
    copy_by_weight = {
        weight: nn.Parameter(placeholder(weight, store.device), requires_grad=False) for weight in model.parameters()
    }
    # With this memo, `deepcopy` substitutes the placeholders and copies no parameter.
    memo = {id(weight): weight_copy for weight, weight_copy in copy_by_weight.items()}
    model_copy = copy.deepcopy(model, memo).to(store.device)
    del memo  # `deepcopy` has added every copied buffer to it

    large_weights = weights_of_units(streamed_units(family, model))
    for weight, weight_copy in copy_by_weight.items():
        value = source.whole(weight)
        can_share_on_device = not weight.requires_grad and weight not in source and value.device == store.device
        if weight not in large_weights or can_share_on_device:
            weight_copy.data = value.to(store.device, copy=weight.requires_grad)
        else:
            store.put(weight_copy, value)
            if not weight.requires_grad:
                store.share(weight_copy, weight)
    return model_copy


def weights_fingerprint(model: nn.Module, read: Callable[[Tensor], Tensor] = Tensor.detach) -> str:
    """Return a hash that identifies a model's weights, from a sample of the elements of each.

    It is the same in float32 and bfloat16, on any device, and under any names and order of the weights. `read` maps a
    parameter to its values, for a model whose parameters are placeholders.
    """
    return _combine_digests(_sampled_digest(read(weight)) for weight in model.parameters())


def same_weights(first: nn.Module, second: nn.Module) -> bool:
    """Return whether the state dicts of two modules have the same names, dtypes and values."""
    first_state = first.state_dict()
    second_state = second.state_dict()
    if first_state.keys() != second_state.keys():
        return False
    for name, weight in first_state.items():
        counterpart = second_state[name]
        if weight.dtype != counterpart.dtype or not torch.equal(weight, counterpart.to(weight.device)):
            return False
    return True


def _sampled_digest(value: Tensor) -> bytes:
    """Hash evenly spaced elements of a weight, rounded to bfloat16 so that float32 gives the same result."""
    stride = max(1, value.numel() // _SAMPLED_ELEMENTS)
    elements = value.flatten()[::stride]
    rounded = elements.to(torch.bfloat16).float()
    return hashlib.sha256(rounded.cpu().numpy().tobytes()).digest()


def _combine_digests(digests: Iterable[bytes]) -> str:
    """Combine the digests of all weights into one hexadecimal hash that does not depend on their order."""
    return hashlib.sha256(b"".join(sorted(digests))).hexdigest()
