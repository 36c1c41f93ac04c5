"""Linear layers whose weight is quantized. To PEFT and to a model's own code they look like the ordinary ones."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from opsd.distributed import placeholder
from opsd.models.layers.quantized_weight import Format, QuantizedWeight


class QuantizedLayer(nn.Module):
    """Has the parameter `packed` in place of `weight`."""

    packed: nn.Parameter
    bias: nn.Parameter | None
    in_features: int
    out_features: int
    format: Format
    compute_dtype: torch.dtype  # PEFT reads this name for its adapters' dtype

    @property
    def quantized(self) -> QuantizedWeight:
        return QuantizedWeight(self.packed.detach(), self.out_features, self.in_features, self.format)

    @property
    def weight(self) -> Tensor:
        """A dequantized copy, for export and for models that read a layer's weight, as Mamba does."""
        if self.packed.is_contiguous():
            matrix = self.quantized.dequantize(self.compute_dtype)
        else:  # a store has taken it away
            like = torch.empty(self.out_features, self.in_features, dtype=self.compute_dtype, device="meta")
            matrix = placeholder(like, self.packed.device)
        return oriented(self, matrix)

    def forward(self, inputs: Tensor) -> Tensor:
        outputs = self.quantized.multiply(inputs)
        return outputs if self.bias is None else outputs + self.bias


class _QuantizedLinear(QuantizedLayer, nn.Linear):  # type: ignore[misc, override]
    pass


class _QuantizedConv1D(QuantizedLayer, Conv1D):
    pass


def make_quantized(layer: Any, weight: QuantizedWeight) -> nn.Parameter:
    """Turn a linear layer into a `QuantizedLayer` that holds `weight`, and return its new parameter."""
    layer.compute_dtype = layer.weight.dtype
    del layer.weight
    layer.__class__ = _QuantizedConv1D if isinstance(layer, Conv1D) else _QuantizedLinear
    layer.packed = nn.Parameter(weight.packed, requires_grad=False)
    layer.out_features = weight.rows
    layer.in_features = weight.columns
    layer.format = weight.format
    return layer.packed


def oriented(layer: nn.Module, matrix: Tensor) -> Tensor:
    """Turn a layer's weight into [outputs, inputs], or back. GPT-2's `Conv1D` stores the transpose."""
    return matrix.T if isinstance(layer, Conv1D) else matrix


def quantized_layers(model: nn.Module) -> list[QuantizedLayer]:
    return [module for module in model.modules() if isinstance(module, QuantizedLayer)]


def rounds_inputs(model: nn.Module) -> bool:
    """Return whether any layer rounds its inputs to 8 bits, which is as coarse as bfloat16."""
    return any(layer.format.outlier_threshold for layer in quantized_layers(model))


@contextmanager
def without_rounding(layer: QuantizedLayer) -> Iterator[None]:
    """Make a layer compute as a float32 one with its dequantized weight would."""
    format = layer.format
    dtype = layer.compute_dtype
    layer.format = replace(format, outlier_threshold=0.0)
    layer.compute_dtype = torch.float32
    try:
        yield
    finally:
        layer.format = format
        layer.compute_dtype = dtype
