"""A frozen matrix in one of bitsandbytes' formats, which is dequantized only while it is being multiplied.

bitsandbytes quantizes and dequantizes, but its layers are not used. On some CPUs they repack their weights into a form
that has no backward pass, and in 8 bits they let the other tokens of a batch change a token's result.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from opsd.models.layers.cpu_matmul import times_transposed

_LARGEST_INT8 = 127.0
# bitsandbytes' value for 1 / 127², which is 0.002% too large. The next layer's rounding would magnify any difference.
_PRODUCT_SCALE = 6.200124e-05
_ALIGNMENT = 16  # the scales start at a multiple of this many bytes


@dataclass(frozen=True)
class Format:
    """A quantization format.

    Attributes:
        name: "nf4", "fp4" or "int8".
        block_size: How many 4-bit weights share one scale. In int8, each row has one scale.
        outlier_threshold: Inputs of smaller magnitude are rounded to 8 bits before the product. 0 turns that off.
    """

    name: str
    block_size: int = 0
    outlier_threshold: float = 0.0


# The defaults of transformers' `BitsAndBytesConfig`.
FORMATS = {"nf4": Format("nf4", block_size=64), "int8": Format("int8", outlier_threshold=6.0)}


@dataclass(frozen=True, eq=False)
class QuantizedWeight:
    """A quantized matrix of [rows, columns], which are a layer's output and input features.

    Its codes and scales share one tensor of bytes, which no training engine casts and a `WeightStore` can move.
    """

    packed: Tensor  # [bytes, 1]: the codes, then padding, then the float32 scales
    rows: int
    columns: int
    format: Format

    @classmethod
    def of(cls, matrix: Tensor, format: Format) -> Self:
        """Quantize a matrix of [out_features, in_features] on its own device.

        For a meta tensor, the result is a meta tensor of the right size, and bitsandbytes is not needed.
        """
        rows, columns = matrix.shape
        if matrix.is_meta:
            scale_count = rows if format.name == "int8" else math.ceil(rows * columns / format.block_size)
            total_bytes = _align(_code_bytes(rows, columns, format)) + scale_count * torch.float32.itemsize
            return cls(matrix.new_empty(total_bytes, 1, dtype=torch.uint8), rows, columns, format)

        from bitsandbytes import functional  # an optional dependency

        matrix = matrix.contiguous()
        if format.name == "int8":
            codes, scales, _ = functional.int8_vectorwise_quant(matrix.half())
        else:
            codes, state = functional.quantize_4bit(matrix, blocksize=format.block_size, quant_type=format.name)
            scales = state.absmax
        return cls.from_parts(codes, scales, rows, columns, format)

    @classmethod
    def from_parts(cls, codes: Tensor, scales: Tensor, rows: int, columns: int, format: Format) -> Self:
        """Pack the codes and scales that bitsandbytes produced for a [rows, columns] matrix into one byte tensor."""
        code_size = _code_bytes(rows, columns, format)
        code_bytes = codes.flatten().view(torch.uint8)[:code_size]
        padding = code_bytes.new_zeros(_align(code_size) - code_size)
        scale_bytes = scales.float().flatten().view(torch.uint8)
        packed = torch.cat([code_bytes, padding, scale_bytes])
        return cls(packed[:, None], rows, columns, format)

    def dequantize(self, dtype: torch.dtype) -> Tensor:
        """Reconstruct the full matrix, [rows, columns], in `dtype`."""
        shape = (self.rows, self.columns)
        if self.packed.is_meta:
            return self.packed.new_empty(shape, dtype=dtype)

        code_size = _code_bytes(self.rows, self.columns, self.format)
        codes = self.packed[:code_size]
        scales = self.packed[_align(code_size) :, 0].view(torch.float32)  # [rows] in int8, else [blocks]
        if self.format.name == "int8":
            matrix = self.packed.new_empty(shape, dtype=dtype)
            return torch.mul(codes.view(torch.int8).view(shape), scales[:, None] / _LARGEST_INT8, out=matrix)

        from bitsandbytes import functional  # an optional dependency

        state = functional.QuantState(
            scales, torch.Size(shape), blocksize=self.format.block_size, quant_type=self.format.name, dtype=dtype
        )
        return functional.dequantize_4bit(codes, state)

    def multiply(self, inputs: Tensor) -> Tensor:
        """Return `inputs @ matrix.T`, from [..., columns] to [..., rows], differentiably and in the inputs' dtype."""
        return _QuantizedProduct.apply(inputs, self.packed, self.rows, self.columns, self.format)


class _QuantizedProduct(torch.autograd.Function):
    """A product with a quantized weight that saves only the packed bytes, and dequantizes again for the gradient."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, packed: Tensor, rows: int, columns: int, format: Format) -> Tensor:
        """Multiply `inputs` of [..., columns] by the transpose of the dequantized weight, giving [..., rows]."""
        ctx.save_for_backward(packed)
        ctx.layout = (rows, columns, format.name, format.block_size, format.outlier_threshold)
        is_backward = False
        return _product_function()(inputs, packed, *ctx.layout, is_backward)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        """Return the gradient of the inputs, which passes straight through their rounding. The weight gets none."""
        (packed,) = ctx.saved_tensors
        is_backward = True
        grad_inputs = _product_function()(gradients[0], packed, *ctx.layout, is_backward)
        return grad_inputs, None, None, None, None


def _product_function() -> Callable[..., Tensor]:
    """Return `_product`, or under `torch.compile` its custom op, which the compiler does not trace into."""
    return _opaque_product if torch.compiler.is_compiling() else _product


def _product(
    states: Tensor,
    packed: Tensor,
    rows: int,
    columns: int,
    name: str,
    block_size: int,
    outlier_threshold: float,
    is_backward: bool,
) -> Tensor:
    """Dequantize a [rows, columns] weight, and multiply `states` by it.

    In the forward pass, `states` are inputs of [..., columns], and the result is [..., rows]. In the backward pass they
    are gradients of [..., rows], and the result is [..., columns]. The `Format` is passed as its three fields, since a
    custom op accepts only tensors and scalars.
    """
    matrix = QuantizedWeight(packed, rows, columns, Format(name, block_size)).dequantize(states.dtype)
    if is_backward:
        return times_transposed(states, matrix.T).contiguous()
    if outlier_threshold:
        states = _round_to_int8(states, outlier_threshold)
    return times_transposed(states, matrix).contiguous()


# If the compiler traced into it, it would save each dequantized matrix for the backward pass, and round differently.
_opaque_product = torch.library.custom_op("opsd::quantized_product", _product, mutates_args=())


@_opaque_product.register_fake
def _fake_product(states: Tensor, packed: Tensor, rows: int, columns: int, *options: Any) -> Tensor:
    """Return an empty tensor with the shape of the result of `_product`, for tracing by `torch.compile`."""
    is_backward = options[-1]
    width = columns if is_backward else rows
    return states.new_empty(*states.shape[:-1], width)


def _round_to_int8(inputs: Tensor, outlier_threshold: float) -> Tensor:
    """Quantize and dequantize `inputs` of [..., features] as LLM.int8() does, with one scale for each token.

    Outliers, whose magnitude is at least `outlier_threshold`, are unchanged. They are chosen for each token separately,
    so that no token's result depends on the others in its batch.
    """
    inliers = inputs.half()
    is_outlier = inliers.abs() >= outlier_threshold
    inliers = inliers.masked_fill(is_outlier, 0)
    absmax = inliers.abs().amax(-1, keepdim=True).float().clamp(min=1e-12)  # [..., 1]; the clamp avoids 0 / 0
    codes = (inliers * (_LARGEST_INT8 / absmax)).round_()
    rounded = codes.mul_(absmax * (_LARGEST_INT8 * _PRODUCT_SCALE))
    return torch.where(is_outlier, inputs, rounded.to(inputs.dtype))


def _code_bytes(rows: int, columns: int, format: Format) -> int:
    """Return the bytes that a matrix's codes take: one for each element in int8, and one for every two in 4 bits."""
    return rows * columns if format.name == "int8" else math.ceil(rows * columns / 2)


def _align(size: int) -> int:
    """Round a number of bytes up to a multiple of `_ALIGNMENT`."""
    return size + -size % _ALIGNMENT
