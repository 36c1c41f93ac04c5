"""Loads, copies, compares and fingerprints a model's weights, wherever a store keeps them."""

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
from opsd.models.streaming import streamed_units, weights_of

_SAMPLED_ELEMENTS = 1024  # of each weight; hashing all of a 7B teacher would slow every start


def load_into(store: WeightStore, pretrained: PretrainedModel, dtype: torch.dtype) -> tuple[Any, str]:
    """Load a model, and return it with its fingerprint, which is that of the values before any quantization.

    Of the weights that the store takes, or that are quantized, only one is ever whole.
    """
    if not (store.streams or pretrained.overlays or is_quantized(pretrained)):
        model = pretrained.load_model(dtype, store.device)
        return model, weights_fingerprint(model)
    check_nothing_is_merged(pretrained)
    model, read = open_lazily(pretrained, dtype)
    large = weights_of(streamed_units(pretrained.family, model)) if store.streams else set()
    quantizer = Quantizer(model, pretrained, store.device)
    digests = []
    for original in list(model.parameters()):
        value = read(original)
        digests.append(_digest(value))
        weight, value = quantizer.convert(original, value)
        if original in large:
            store.put(weight, value)
        else:
            weight.data = value.to(store.device)
        del value
    speed_up_linear_layers(model.to(store.device))
    return model, _joined(digests)


def frozen_copy(model: Any, family: Family, source: WeightStore, store: WeightStore) -> Any:
    """`model`, which is in `source`, as it is now. Weights that will not train share their memory where they can."""
    twins = {weight: nn.Parameter(placeholder(weight, store.device), False) for weight in model.parameters()}
    copied = copy.deepcopy(model, {id(weight): twin for weight, twin in twins.items()}).to(store.device)
    large = weights_of(streamed_units(family, model))
    for weight, twin in twins.items():
        value = source.whole(weight)
        is_at_hand = not weight.requires_grad and weight not in source and value.device == store.device
        if weight not in large or is_at_hand:
            twin.data = value.to(store.device, copy=weight.requires_grad)
        else:
            store.put(twin, value)
            if not weight.requires_grad:
                store.share(twin, weight)
    return copied


def weights_fingerprint(model: nn.Module, read: Callable[[Tensor], Tensor] = Tensor.detach) -> str:
    """The same in either dtype, on any device, and whatever transformers calls the weights."""
    return _joined(_digest(read(weight)) for weight in model.parameters())


def same_weights(first: nn.Module, second: nn.Module) -> bool:
    ours, theirs = first.state_dict(), second.state_dict()
    return ours.keys() == theirs.keys() and all(
        weight.dtype == theirs[name].dtype and torch.equal(weight, theirs[name].to(weight.device))
        for name, weight in ours.items()
    )


def _digest(value: Tensor) -> bytes:
    sample = value.flatten()[:: max(1, value.numel() // _SAMPLED_ELEMENTS)]
    return hashlib.sha256(sample.to(torch.bfloat16).float().cpu().numpy().tobytes()).digest()


def _joined(digests: Iterable[bytes]) -> str:
    return hashlib.sha256(b"".join(sorted(digests))).hexdigest()
