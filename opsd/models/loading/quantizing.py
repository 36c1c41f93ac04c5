"""Deciding whether a model is loaded in 4 or 8 bits, and quantizing its layers while it loads."""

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
from opsd.models.layers.quantized_linear import make_quantized, transpose_if_conv1d
from opsd.models.layers.quantized_weight import FORMATS, QuantizedWeight
from opsd.models.loading.bitsandbytes_files import pop_stored_weights
from opsd.models.loading.overlays import WeightReader
from opsd.models.loading.pretrained import PretrainedModel
from opsd.models.loading.quantized_checkpoints import bitsandbytes_format, quantization_config_of, require_bitsandbytes
from opsd.plugins import STUDENT

log = logging.getLogger(__name__)


def is_quantized(pretrained: PretrainedModel) -> bool:
    """Return whether a model is loaded in 4 or 8 bits, because of its setting or because bitsandbytes saved it."""
    return bool(pretrained.quantization or bitsandbytes_format(pretrained.family.config))


def check_quantization(pretrained: PretrainedModel, config: Config) -> None:
    """Raise a `UserError` if a model is quantized and that cannot work in this run. No weights are loaded."""
    if not is_quantized(pretrained):
        return

    role = pretrained.role
    saved_format = bitsandbytes_format(pretrained.family.config)
    settings = config.student if role == STUDENT else config.all_teachers[role]
    if saved_format:
        cause = f"{role}.model, {pretrained.name}, was saved by bitsandbytes in {saved_format}"
    elif settings.quantization:
        cause = f"{role}.quantization is {settings.quantization}"
    else:  # it inherits the student's format, or the one that it was trained in
        cause = f"{role}.model, {pretrained.source}, is in {pretrained.quantization}"

    if saved_format and pretrained.quantization not in (None, saved_format):
        raise UserError(f"{role}.quantization is {pretrained.quantization}, but {cause}. Leave the setting out.")
    conflict = config.why_not_quantized(role)
    if conflict:
        raise UserError(f"{cause}, but {conflict}.")
    require_bitsandbytes(cause)
    check_nothing_is_merged(pretrained)
    if role == STUDENT and config.rollout.merge_weights is True:
        log.warning("rollout.merge_weights leaves quantized layers as they are, since their copies would be whole.")


def check_nothing_is_merged(pretrained: PretrainedModel) -> None:
    """Raise a `UserError` if an adapter or checkpoint would have to be merged into weights saved by bitsandbytes.

    Rounding the merged weights again would undo most of the change.
    """
    if pretrained.overlays and bitsandbytes_format(pretrained.family.config):
        raise UserError(
            f"{pretrained.role}.model: {pretrained.source} would have to be merged into {pretrained.name}, which was "
            "saved by bitsandbytes. Write whole weights first, with `opsd export --merge-lora`."
        )


def layers_to_quantize(model: Any, family: Family) -> dict[Tensor, nn.Module]:
    """Return the linear layers that should be quantized, keyed by their weights.

    They are the decoder's layers that transformers would quantize. The LM head, LoRA factors, tied weights and layers
    that must stay in float32 are left out.
    """
    parts = family.parts(model)
    decoder_weights = set(parts.decoder.parameters())
    use_counts = Counter(weight for _, weight in model.named_parameters(remove_duplicate=False))
    float32_patterns = model._keep_in_fp32_modules or ()
    skipped_patterns = [*float32_patterns, r".*\.lora_[AB]"]

    layers: dict[Tensor, nn.Module] = {}
    for name, layer in model.named_modules():
        if not (is_plain_linear(layer) or isinstance(layer, Conv1D)) or layer is parts.head:
            continue
        weight = layer.weight
        is_untied = use_counts[weight] == 1
        is_eligible = weight in decoder_weights and is_untied and weight.dtype == model.dtype
        if is_eligible and should_convert_module(name, skipped_patterns):
            layers[weight] = layer
    return layers


class Quantizer:
    """A converter that quantizes the layers of a lazily opened model one by one, as their weights are read."""

    def __init__(self, model: Any, pretrained: PretrainedModel, device: torch.device) -> None:
        self._device = device
        self._quantization = pretrained.quantization
        self._stored_by_layer = pop_stored_weights(model)  # empty unless bitsandbytes saved the model
        self._layer_by_weight: dict[Tensor, nn.Module] = {}
        if is_quantized(pretrained):
            self._layer_by_weight = layers_to_quantize(model, pretrained.family)
            _warn_of_unquantized_experts(model, pretrained.role)
        if bitsandbytes_format(pretrained.family.config):  # a layer that was saved unquantized stays so
            self._layer_by_weight = {
                weight: layer for weight, layer in self._layer_by_weight.items() if layer in self._stored_by_layer
            }

    def convert(self, weight: nn.Parameter, value: Tensor) -> tuple[nn.Parameter, Tensor]:
        """Quantize in place the layer that owns the placeholder `weight`, whose real values are `value`.

        Returns:
            The layer's new parameter and its packed bytes, or both arguments unchanged if the weight is not one that
            should be quantized.
        """
        layer = self._layer_by_weight.get(weight)
        if layer is None:
            return weight, value
        if layer in self._stored_by_layer:
            quantized = self._stored_by_layer[layer]
        else:
            assert self._quantization
            matrix = transpose_if_conv1d(layer, value.to(self._device))  # [out_features, in_features]
            quantized = QuantizedWeight.of(matrix, FORMATS[self._quantization])
        return make_quantized(layer, quantized), quantized.packed


def quantize_skeleton(model: Any, pretrained: PretrainedModel) -> None:
    """Convert the layers of a model on the meta device to the quantized ones that it will have once it is loaded."""
    if not is_quantized(pretrained):
        return

    config = pretrained.family.config
    is_int8 = "int8" in (pretrained.quantization, bitsandbytes_format(config))
    format = FORMATS["int8"] if is_int8 else FORMATS["nf4"]  # nf4 also stands in for fp4, which has the same size
    quantization_config = quantization_config_of(config) or {}
    skipped_patterns = quantization_config.get("llm_int8_skip_modules")

    name_by_layer = {layer: name for name, layer in model.named_modules()}
    for weight, layer in layers_to_quantize(model, pretrained.family).items():
        if should_convert_module(name_by_layer[layer], skipped_patterns):
            make_quantized(layer, QuantizedWeight.of(transpose_if_conv1d(layer, weight), format))


def rounding_reader(model: Any, pretrained: PretrainedModel, read: WeightReader) -> WeightReader:
    """Wrap `read` so that it quantizes and then dequantizes each weight that loading would quantize.

    The weights of the lazily opened `model` then read as the values that the quantized model computes with.
    """
    quantization = pretrained.quantization
    if quantization is None or bitsandbytes_format(pretrained.family.config):
        return read
    require_bitsandbytes(f"The model was trained over a base in {quantization}")
    layer_by_weight = layers_to_quantize(model, pretrained.family)

    def read_rounded(weight: Tensor) -> Tensor:
        value = read(weight)
        if weight not in layer_by_weight:
            return value
        layer = layer_by_weight[weight]
        quantized = QuantizedWeight.of(transpose_if_conv1d(layer, value), FORMATS[quantization])
        return transpose_if_conv1d(layer, quantized.dequantize(value.dtype)).contiguous()

    return read_rounded


def _warn_of_unquantized_experts(model: Any, role: str) -> None:
    """Warn if a model has MoE experts, which bitsandbytes leaves unquantized, and state their share of the weights."""
    expert_elements = sum(weight.numel() for weight in expert_weights(model).values())
    if expert_elements:
        share = expert_elements / sum(weight.numel() for weight in model.parameters())
        log.warning(f"{role}.model has {share:.0%} of its weights in experts, which bitsandbytes does not quantize.")
