"""Takes over a checkpoint that was saved by bitsandbytes, once transformers has loaded it."""

import math
import re
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from opsd.distributed import placeholder
from opsd.errors import UserError
from opsd.models.layers.quantized_linear import oriented
from opsd.models.layers.quantized_weight import Format, QuantizedWeight
from opsd.models.loading.overlays import Reader

_STORED = "stored_weights"


def with_ordinary_layers(model: Any, dtype: torch.dtype) -> tuple[Any, Reader]:
    """Replace bitsandbytes' layers by ordinary ones whose weights are placeholders. Return the model and its reader."""
    import bitsandbytes  # need not be installed

    layer_by_weight: dict[Tensor, nn.Module] = {}
    stored: dict[nn.Module, QuantizedWeight] = {}
    for name, module in list(model.named_modules()):
        if isinstance(module, bitsandbytes.nn.Linear4bit | bitsandbytes.nn.Linear8bitLt):
            layer = _ordinary_layer(module, dtype)
            is_int8 = isinstance(module, bitsandbytes.nn.Linear8bitLt)
            if getattr(module.weight, "SCB" if is_int8 else "quant_state", None) is None:
                raise UserError(f"its config says that bitsandbytes saved it, but its files have no scales for {name}")
            stored[layer] = _int8_weight(module) if is_int8 else _four_bit_weight(module)
            layer_by_weight[layer.weight] = layer
            model.set_submodule(name, layer)
    _cast_weights(model, dtype, layer_by_weight)
    _forget_quantizer(model)
    vars(model)[_STORED] = stored

    def read(weight: Tensor) -> Tensor:
        if weight not in layer_by_weight:
            return weight.detach()
        layer = layer_by_weight[weight]
        return oriented(layer, stored[layer].dequantize(weight.dtype)).contiguous()

    return model, read


def take_stored_weights(model: nn.Module) -> dict[nn.Module, QuantizedWeight]:
    """Take from a model the quantized weights of its checkpoint, by layer. Only `with_ordinary_layers` leaves any."""
    return vars(model).pop(_STORED, {})


def _ordinary_layer(module: Any, dtype: torch.dtype) -> Any:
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
    # To bitsandbytes, a threshold of 0 means that nothing is an outlier.
    format = Format("int8", outlier_threshold=module.state.threshold or math.inf)
    weight = module.weight
    return QuantizedWeight.from_parts(weight.data, weight.SCB, module.out_features, module.in_features, format)


def _four_bit_weight(module: Any) -> QuantizedWeight:
    from bitsandbytes import functional  # need not be installed

    state = module.weight.quant_state
    scales = state.absmax
    if state.nested:  # double quantization
        scales = functional.dequantize_blockwise(scales, state.state2) + state.offset
    format = Format(state.quant_type, block_size=state.blocksize)
    return QuantizedWeight.from_parts(module.weight.data, scales, module.out_features, module.in_features, format)


def _cast_weights(model: Any, dtype: torch.dtype, placeholders: Collection[Tensor]) -> None:
    """Give the weights that were saved whole the dtype that was asked for. transformers leaves them as stored."""
    in_float32 = [pattern.replace("*", ".*") for pattern in model._get_dtype_plan(dtype)]
    for name, weight in model.named_parameters():
        if weight.is_floating_point() and weight not in placeholders:
            stays_wide = any(re.search(pattern, name) for pattern in in_float32)
            weight.data = weight.data.to(torch.float32 if stays_wide else dtype)


def _forget_quantizer(model: Any) -> None:
    """Remove what would make transformers and PEFT treat the model as bitsandbytes', or save it as that."""
    model.hf_quantizer.remove_quantization_config(model)
    for flag in ("is_loaded_in_4bit", "is_loaded_in_8bit"):
        vars(model).pop(flag, None)
