"""Converting a model that bitsandbytes saved, once transformers has loaded it, to opsd's quantized weights."""

import math
import re
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from opsd.distributed import placeholder
from opsd.errors import UserError
from opsd.models.layers.quantized_linear import transpose_if_conv1d
from opsd.models.layers.quantized_weight import Format, QuantizedWeight
from opsd.models.loading.overlays import WeightReader

# The attribute of the model in which `replace_bitsandbytes_layers` leaves the quantized weights.
_STORED_WEIGHTS_ATTRIBUTE = "stored_weights"


def replace_bitsandbytes_layers(model: Any, dtype: torch.dtype) -> tuple[Any, WeightReader]:
    """Replace a model's bitsandbytes layers in place with ordinary linear layers whose weights are placeholders.

    The quantized weights stay attached to the model until `pop_stored_weights` collects them.

    Returns:
        The model, and a function that returns the values of one of its weights, dequantizing it if necessary.
    """
    import bitsandbytes  # an optional dependency

    layer_by_weight: dict[Tensor, nn.Module] = {}
    quantized_by_layer: dict[nn.Module, QuantizedWeight] = {}
    for name, module in list(model.named_modules()):
        if not isinstance(module, bitsandbytes.nn.Linear4bit | bitsandbytes.nn.Linear8bitLt):
            continue
        layer = _placeholder_layer(module, dtype)
        is_int8 = isinstance(module, bitsandbytes.nn.Linear8bitLt)
        scales_attribute = "SCB" if is_int8 else "quant_state"
        if getattr(module.weight, scales_attribute, None) is None:
            raise UserError(f"its config says that bitsandbytes saved it, but its files have no scales for {name}")
        quantized_by_layer[layer] = _int8_weight(module) if is_int8 else _four_bit_weight(module)
        layer_by_weight[layer.weight] = layer
        model.set_submodule(name, layer)

    _cast_unquantized_weights(model, dtype, layer_by_weight)
    _remove_quantizer(model)
    vars(model)[_STORED_WEIGHTS_ATTRIBUTE] = quantized_by_layer

    def read(weight: Tensor) -> Tensor:
        if weight not in layer_by_weight:
            return weight.detach()
        layer = layer_by_weight[weight]
        matrix = quantized_by_layer[layer].dequantize(weight.dtype)  # [out_features, in_features]
        return transpose_if_conv1d(layer, matrix).contiguous()

    return model, read


def pop_stored_weights(model: nn.Module) -> dict[nn.Module, QuantizedWeight]:
    """Remove and return the quantized weights, by layer, that `replace_bitsandbytes_layers` left on a model, if any."""
    return vars(model).pop(_STORED_WEIGHTS_ATTRIBUTE, {})


def _placeholder_layer(module: Any, dtype: torch.dtype) -> Any:
    """Build the `nn.Linear` or `Conv1D` that replaces a bitsandbytes layer, with its bias and a placeholder weight."""
    with torch.device("meta"):
        if issubclass(module.source_cls, Conv1D):
            layer = Conv1D(module.out_features, module.in_features)
        else:
            layer = nn.Linear(module.in_features, module.out_features, bias=False)
    layer.weight = nn.Parameter(placeholder(layer.weight.to(dtype), module.weight.device))
    if module.bias is not None:
        layer.bias = nn.Parameter(module.bias.detach().to(dtype))
    return layer.eval()


def _int8_weight(module: Any) -> QuantizedWeight:
    """Repack the codes and scales of a bitsandbytes `Linear8bitLt` as a `QuantizedWeight`."""
    # To bitsandbytes, a threshold of 0 means that nothing is an outlier.
    format = Format("int8", outlier_threshold=module.state.threshold or math.inf)
    weight = module.weight
    return QuantizedWeight.from_parts(weight.data, weight.SCB, module.out_features, module.in_features, format)


def _four_bit_weight(module: Any) -> QuantizedWeight:
    """Repack the codes and scales of a bitsandbytes `Linear4bit` as a `QuantizedWeight`."""
    from bitsandbytes import functional  # an optional dependency

    state = module.weight.quant_state
    scales = state.absmax  # [blocks]
    if state.nested:  # with double quantization, the scales are quantized too
        scales = functional.dequantize_blockwise(scales, state.state2) + state.offset
    format = Format(state.quant_type, block_size=state.blocksize)
    return QuantizedWeight.from_parts(module.weight.data, scales, module.out_features, module.in_features, format)


def _cast_unquantized_weights(model: Any, dtype: torch.dtype, placeholders: Collection[Tensor]) -> None:
    """Cast all floating-point weights except `placeholders` to `dtype`, or to float32 where the model requires it.

    When it loads a quantized model, transformers leaves these weights in the dtype of the files.
    """
    float32_patterns = [pattern.replace("*", ".*") for pattern in model._get_dtype_plan(dtype)]
    for name, weight in model.named_parameters():
        if weight.is_floating_point() and weight not in placeholders:
            stays_float32 = any(re.search(pattern, name) for pattern in float32_patterns)
            weight.data = weight.data.to(torch.float32 if stays_float32 else dtype)


def _remove_quantizer(model: Any) -> None:
    """Remove the config and flags that make transformers and PEFT treat or save a model as a bitsandbytes one."""
    model.hf_quantizer.remove_quantization_config(model)
    for flag in ("is_loaded_in_4bit", "is_loaded_in_8bit"):
        vars(model).pop(flag, None)
