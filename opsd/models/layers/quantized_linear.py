"""Linear layers with a quantized weight. To PEFT and to a model's own code, they look like ordinary ones."""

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
    """A frozen linear layer whose parameter `packed`, the bytes of a `QuantizedWeight`, replaces `weight`."""

    packed: nn.Parameter
    bias: nn.Parameter | None
    in_features: int
    out_features: int
    format: Format
    compute_dtype: torch.dtype  # PEFT reads this attribute to choose its adapters' dtype

    @property
    def quantized(self) -> QuantizedWeight:
        """The layer's weight as a `QuantizedWeight`, which shares the memory of `packed`."""
        return QuantizedWeight(self.packed.detach(), self.out_features, self.in_features, self.format)

    @property
    def weight(self) -> Tensor:
        """A dequantized copy of the weight, for export and for models that access it directly, as Mamba does.

        While `packed` is offloaded, this is a placeholder of the right shape and dtype.
        """
        if self.packed.is_contiguous():
            matrix = self.quantized.dequantize(self.compute_dtype)
        else:  # `packed` is itself a placeholder, an expanded scalar
            like = torch.empty(self.out_features, self.in_features, dtype=self.compute_dtype, device="meta")
            matrix = placeholder(like, self.packed.device)
        return transpose_if_conv1d(self, matrix)

    def forward(self, inputs: Tensor) -> Tensor:
        """Apply the quantized weight and the bias, from [..., in_features] to [..., out_features]."""
        outputs = self.quantized.multiply(inputs)
        return outputs if self.bias is None else outputs + self.bias


class _QuantizedLinear(QuantizedLayer, nn.Linear):  # type: ignore[misc, override]
    """A quantized layer that is still an instance of `nn.Linear`."""


class _QuantizedConv1D(QuantizedLayer, Conv1D):
    """A quantized layer that is still an instance of GPT-2's `Conv1D`."""


def make_quantized(layer: Any, weight: QuantizedWeight) -> nn.Parameter:
    """Convert a linear layer in place to a `QuantizedLayer` with `weight`, and return its new `packed` parameter."""
    layer.compute_dtype = layer.weight.dtype
    del layer.weight
    layer.__class__ = _QuantizedConv1D if isinstance(layer, Conv1D) else _QuantizedLinear
    layer.packed = nn.Parameter(weight.packed, requires_grad=False)
    layer.out_features = weight.rows
    layer.in_features = weight.columns
    layer.format = weight.format
    return layer.packed


def transpose_if_conv1d(layer: nn.Module, matrix: Tensor) -> Tensor:
    """Convert a layer's weight to [out_features, in_features], or back. Only GPT-2's `Conv1D` stores the transpose."""
    return matrix.T if isinstance(layer, Conv1D) else matrix


def quantized_layers(model: nn.Module) -> list[QuantizedLayer]:
    """Return all of a model's layers that are quantized to 4 or 8 bits."""
    return [module for module in model.modules() if isinstance(module, QuantizedLayer)]


def rounds_inputs(model: nn.Module) -> bool:
    """Return whether any layer of a model rounds its inputs to 8 bits, which is as imprecise as bfloat16."""
    return any(layer.format.outlier_threshold for layer in quantized_layers(model))


@contextmanager
def without_rounding(layer: QuantizedLayer) -> Iterator[None]:
    """Temporarily make a quantized layer compute like a float32 one with the dequantized weight, on exact inputs."""
    original_format = layer.format
    original_dtype = layer.compute_dtype
    layer.format = replace(original_format, outlier_threshold=0.0)
    layer.compute_dtype = torch.float32
    try:
        yield
    finally:
        layer.format = original_format
        layer.compute_dtype = original_dtype
