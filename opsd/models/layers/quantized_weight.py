"""A frozen matrix in one of bitsandbytes' formats, and its products. It is whole only while it is being multiplied.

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
# bitsandbytes' value for 1 / 127², which is 0.002% too large. The next layer's rounding would magnify a difference.
_PRODUCT_SCALE = 6.200124e-05
_ALIGNMENT = 16  # bytes, at a multiple of which the scales begin


@dataclass(frozen=True)
class Format:
    name: str  # nf4, fp4 or int8
    block_size: int = 0  # so many weights of 4 bits share a scale. In 8 bits a row does.
    outlier_threshold: float = 0.0  # inputs that are smaller than this are rounded to 8 bits


# As transformers' BitsAndBytesConfig has them by default.
FORMATS = {"nf4": Format("nf4", block_size=64), "int8": Format("int8", outlier_threshold=6.0)}


@dataclass(frozen=True, eq=False)
class QuantizedWeight:
    """Codes and scales lie in one tensor of bytes, which no engine casts and which a store can move as it is."""

    packed: Tensor  # [bytes, 1]: the codes, and then the float32 scales
    rows: int
    columns: int
    format: Format

    @classmethod
    def of(cls, matrix: Tensor, format: Format) -> Self:
        """Quantize a matrix of [outputs, inputs] on its own device. One on the meta device only gets its size."""
        rows, columns = matrix.shape
        if matrix.is_meta:
            scale_count = rows if format.name == "int8" else math.ceil(rows * columns / format.block_size)
            size = _aligned(_code_bytes(rows, columns, format)) + scale_count * torch.float32.itemsize
            return cls(matrix.new_empty(size, 1, dtype=torch.uint8), rows, columns, format)
        from bitsandbytes import functional  # need not be installed

        matrix = matrix.contiguous()
        if format.name == "int8":
            codes, scales, _ = functional.int8_vectorwise_quant(matrix.half())
        else:
            codes, state = functional.quantize_4bit(matrix, blocksize=format.block_size, quant_type=format.name)
            scales = state.absmax
        return cls.from_parts(codes, scales, rows, columns, format)

    @classmethod
    def from_parts(cls, codes: Tensor, scales: Tensor, rows: int, columns: int, format: Format) -> Self:
        """Join the codes and the scales that bitsandbytes has made."""
        size = _code_bytes(rows, columns, format)
        code_bytes = codes.flatten().view(torch.uint8)[:size]
        padding = code_bytes.new_zeros(_aligned(size) - size)
        packed = torch.cat([code_bytes, padding, scales.float().flatten().view(torch.uint8)])
        return cls(packed[:, None], rows, columns, format)

    def dequantize(self, dtype: torch.dtype) -> Tensor:
        """Return the matrix that it stands for."""
        shape = self.rows, self.columns
        if self.packed.is_meta:
            return self.packed.new_empty(shape, dtype=dtype)
        size = _code_bytes(self.rows, self.columns, self.format)
        codes = self.packed[:size]
        scales = self.packed[_aligned(size) :, 0].view(torch.float32)
        if self.format.name == "int8":
            matrix = self.packed.new_empty(shape, dtype=dtype)
            return torch.mul(codes.view(torch.int8).view(shape), scales[:, None] / _LARGEST_INT8, out=matrix)
        from bitsandbytes import functional  # need not be installed

        state = functional.QuantState(
            scales, torch.Size(shape), blocksize=self.format.block_size, quant_type=self.format.name, dtype=dtype
        )
        return functional.dequantize_4bit(codes, state)

    def multiply(self, inputs: Tensor) -> Tensor:
        """Return `inputs @ matrix.T`, in the inputs' dtype."""
        return _Product.apply(inputs, self.packed, self.rows, self.columns, self.format)


class _Product(torch.autograd.Function):
    """Keeps only the packed weight for the backward pass. The gradient passes straight through the inputs' rounding."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, packed: Tensor, rows: int, columns: int, format: Format) -> Tensor:
        ctx.save_for_backward(packed)
        ctx.layout = rows, columns, format.name, format.block_size, format.outlier_threshold
        return _product_to_call()(inputs, packed, *ctx.layout, False)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (packed,) = ctx.saved_tensors
        return _product_to_call()(gradients[0], packed, *ctx.layout, True), None, None, None, None


def _product_to_call() -> Callable[..., Tensor]:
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
    matrix = QuantizedWeight(packed, rows, columns, Format(name, block_size)).dequantize(states.dtype)
    if is_backward:
        return times_transposed(states, matrix.T).contiguous()
    if outlier_threshold:
        states = _rounded_to_int8(states, outlier_threshold)
    return times_transposed(states, matrix).contiguous()


# A compiler that saw inside would keep each dequantized matrix for the backward pass, and would round otherwise.
_opaque_product = torch.library.custom_op("opsd::quantized_product", _product, mutates_args=())


@_opaque_product.register_fake
def _empty_product(states: Tensor, packed: Tensor, rows: int, columns: int, *others: Any) -> Tensor:
    is_backward = others[-1]
    return states.new_empty(*states.shape[:-1], columns if is_backward else rows)


def _rounded_to_int8(inputs: Tensor, outlier_threshold: float) -> Tensor:
    """Round each token's inputs as LLM.int8() does for a batch of that token alone. Its outliers stay as they are."""
    halves = inputs.half()
    is_outlier = halves.abs() >= outlier_threshold
    halves = halves.masked_fill(is_outlier, 0)
    largest = halves.abs().amax(-1, keepdim=True).float().clamp(min=1e-12)  # a row of zeros stays one
    codes = (halves * (_LARGEST_INT8 / largest)).round_()
    rounded = codes.mul_(largest * (_LARGEST_INT8 * _PRODUCT_SCALE))
    return torch.where(is_outlier, inputs, rounded.to(inputs.dtype))


def _code_bytes(rows: int, columns: int, format: Format) -> int:
    return rows * columns if format.name == "int8" else math.ceil(rows * columns / 2)


def _aligned(size: int) -> int:
    return size + -size % _ALIGNMENT
