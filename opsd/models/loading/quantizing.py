"""Decides whether a model is held in 4 or 8 bits, and which of its layers are."""

import logging
from collections import Counter
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D
from transformers.quantizers.quantizers_utils import should_convert_module

from opsd.config import Config
from opsd.errors import UserError
from opsd.models.expert_lora import expert_weights
from opsd.models.families.base import Family
from opsd.models.layers.cpu_matmul import is_plain_linear
from opsd.models.layers.quantized_linear import make_quantized, oriented
from opsd.models.layers.quantized_weight import FORMATS, QuantizedWeight
from opsd.models.loading.bitsandbytes_files import take_stored_weights
from opsd.models.loading.overlays import Reader
from opsd.models.loading.pretrained import PretrainedModel
from opsd.models.loading.quantized import bitsandbytes_format, quantization_of, require_bitsandbytes
from opsd.plugins import STUDENT

log = logging.getLogger(__name__)


def is_quantized(pretrained: PretrainedModel) -> bool:
    """Return whether a model is held in 4 or 8 bits, by its setting or because bitsandbytes saved it."""
    return bool(pretrained.quantization or bitsandbytes_format(pretrained.family.config))


def check_quantization(pretrained: PretrainedModel, config: Config) -> None:
    """Refuse a quantized model that cannot work in this run. That needs no weights."""
    if not is_quantized(pretrained):
        return
    role = pretrained.role
    saved_format = bitsandbytes_format(pretrained.family.config)
    settings = config.student if role == STUDENT else config.all_teachers[role]
    if saved_format:
        cause = f"{role}.model, {pretrained.name}, was saved by bitsandbytes in {saved_format}"
    elif settings.quantization:
        cause = f"{role}.quantization is {settings.quantization}"
    else:  # it has the student's format, or the one that it was trained in
        cause = f"{role}.model, {pretrained.source}, is in {pretrained.quantization}"
    if saved_format and pretrained.quantization not in (None, saved_format):
        raise UserError(f"{role}.quantization is {pretrained.quantization}, but {cause}. Leave the setting out.")
    if conflict := config.why_not_quantized(role):
        raise UserError(f"{cause}, but {conflict}.")
    require_bitsandbytes(cause)
    check_nothing_is_merged(pretrained)
    if role == STUDENT and config.rollout.merge_weights is True:
        log.warning("rollout.merge_weights leaves quantized layers as they are, since their copies would be whole.")


def check_nothing_is_merged(pretrained: PretrainedModel) -> None:
    """Refuse to merge into weights that are already quantized. Rounding them again would undo most of the change."""
    if pretrained.overlays and bitsandbytes_format(pretrained.family.config):
        raise UserError(
            f"{pretrained.role}.model: {pretrained.source} would have to be merged into {pretrained.name}, which was "
            "saved by bitsandbytes. Write whole weights first, with `opsd export --merge-lora`."
        )


def layers_to_quantize(model: Any, family: Family) -> dict[Tensor, nn.Module]:
    """Map the weight of each layer that is quantized to that layer.

    They are the layers that transformers would quantize, as far as they are in the decoder.
    """
    parts = family.parts(model)
    in_decoder = set(parts.decoder.parameters())
    owners = Counter(weight for _, weight in model.named_parameters(remove_duplicate=False))
    kept_whole = [*(model._keep_in_fp32_modules or ()), r".*\.lora_[AB]"]
    layers: dict[Tensor, nn.Module] = {}
    for name, layer in model.named_modules():
        if not (is_plain_linear(layer) or isinstance(layer, Conv1D)) or layer is parts.head:
            continue
        weight = layer.weight
        is_ordinary = owners[weight] == 1 and weight.dtype == model.dtype
        if weight in in_decoder and is_ordinary and should_convert_module(name, kept_whole):
            layers[weight] = layer
    return layers


class Quantizer:
    """Quantizes the layers of a lazily opened model one by one, as their weights are read."""

    def __init__(self, model: Any, pretrained: PretrainedModel, device: torch.device) -> None:
        self._device = device
        self._quantization = pretrained.quantization
        self._stored = take_stored_weights(model)
        self._layers: dict[Tensor, nn.Module] = {}
        if is_quantized(pretrained):
            self._layers = layers_to_quantize(model, pretrained.family)
            _warn_of_experts(model, pretrained.role)
        if bitsandbytes_format(pretrained.family.config):  # a layer that was saved whole stays so
            self._layers = {weight: layer for weight, layer in self._layers.items() if layer in self._stored}

    def convert(self, weight: nn.Parameter, value: Tensor) -> tuple[nn.Parameter, Tensor]:
        """Return the parameter that now stands in the place of `weight`, and its value. Most stay as they are."""
        layer = self._layers.get(weight)
        if layer is None:
            return weight, value
        if layer in self._stored:
            quantized = self._stored[layer]
        else:
            assert self._quantization
            quantized = QuantizedWeight.of(oriented(layer, value.to(self._device)), FORMATS[self._quantization])
        return make_quantized(layer, quantized), quantized.packed


def quantize_skeleton(model: Any, pretrained: PretrainedModel) -> None:
    """Give a model on the meta device the quantized layers that it will have once it is loaded."""
    if not is_quantized(pretrained):
        return
    config = pretrained.family.config
    # fp4 has nf4's size.
    format = FORMATS["int8" if "int8" in (pretrained.quantization, bitsandbytes_format(config)) else "nf4"]
    saved_whole = (quantization_of(config) or {}).get("llm_int8_skip_modules")
    names = {layer: name for name, layer in model.named_modules()}
    for weight, layer in layers_to_quantize(model, pretrained.family).items():
        if should_convert_module(names[layer], saved_whole):
            make_quantized(layer, QuantizedWeight.of(oriented(layer, weight), format))


def rounding_reader(model: Any, pretrained: PretrainedModel, read: Reader) -> Reader:
    """Return a reader that gives the weights of a lazily opened `model` the values that they have once it is loaded."""
    quantization = pretrained.quantization
    if quantization is None or bitsandbytes_format(pretrained.family.config):
        return read
    require_bitsandbytes(f"The model was trained over a base in {quantization}")
    layers = layers_to_quantize(model, pretrained.family)

    def read_rounded(weight: Tensor) -> Tensor:
        value = read(weight)
        if weight not in layers:
            return value
        quantized = QuantizedWeight.of(oriented(layers[weight], value), FORMATS[quantization])
        return oriented(layers[weight], quantized.dequantize(value.dtype)).contiguous()

    return read_rounded


def _warn_of_experts(model: Any, role: str) -> None:
    in_experts = sum(weight.numel() for weight in expert_weights(model).values())
    if in_experts:
        share = in_experts / sum(weight.numel() for weight in model.parameters())
        log.warning(f"{role}.model has {share:.0%} of its weights in experts, which bitsandbytes does not quantize.")
