"""Faster float32 matrix products on a CPU, through oneDNN.

On AMD processors, for which MKL is not tuned, it computes all products. On any processor, it computes those of a
decoding step. The choice depends on the processor and never on timing, so a resumed run rounds as the first job did.
"""

from collections.abc import Callable, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

# For the few rows of a decoding step, a weight with fewer elements is not worth oneDNN's overhead per call.
_FEWEST_WEIGHTS = 100_000
# The batch size for which oneDNN optimizes a weight's layout. The layout works for any number of rows.
_USUAL_ROWS = 32
_COLUMNS_AT_ONCE = 4096  # few enough that the allocator reuses the memory of oneDNN's results


@cache
def _onednn_is_faster() -> bool:
    """Return whether oneDNN is available and the CPU is an AMD one, for which torch's default, MKL, is not tuned."""
    cpuinfo = Path("/proc/cpuinfo")
    return torch.backends.mkldnn.is_available() and cpuinfo.exists() and "AuthenticAMD" in cpuinfo.read_text()


def _suits_onednn(first: Tensor, second: Tensor) -> bool:
    """Return whether oneDNN should multiply two tensors: both are non-empty float32 on a CPU where it is faster."""
    is_supported = all(tensor.is_cpu and tensor.dtype == torch.float32 and tensor.numel() for tensor in (first, second))
    return is_supported and _onednn_is_faster()


def times_transposed(first: Tensor, second: Tensor, bias: Tensor | None = None) -> Tensor:
    """Compute `first @ second.T + bias` with the fastest kernel, from [..., k] and [n, k] to [..., n].

    The result may have no gradient, so use this only outside autograd.
    """
    if _suits_onednn(first, second):
        return torch.ops.mkldnn._linear_pointwise(first, second, bias, "none", [], "")
    return nn.functional.linear(first, second, bias)


def times_transposed_into(out: Tensor, first: Tensor, second: Tensor) -> None:
    """Write `first @ second.T`, from [m, k] and [n, k], into the existing [m, n] tensor `out`.

    Allocating a large result anew would cost page faults.
    """
    if not _suits_onednn(first, second):
        torch.mm(first, second.T, out=out)
        return
    out_chunks = out.split(_COLUMNS_AT_ONCE, dim=1)
    second_chunks = second.split(_COLUMNS_AT_ONCE)
    for out_chunk, second_chunk in zip(out_chunks, second_chunks, strict=True):
        out_chunk.copy_(times_transposed(first, second_chunk))


def linear_in_place(weight: Tensor, bias: Tensor | None) -> Callable[[Tensor], Tensor]:
    """Return a CPU linear function for a decoding step, [rows, in] to [rows, out], that does not copy `weight`."""
    if weight.numel() < _FEWEST_WEIGHTS:
        return _matmul_function(weight.T, bias)
    return partial(times_transposed, second=weight, bias=bias)


def linear_for_few_rows(weights: Sequence[Tensor], bias: Tensor | None) -> Callable[[Tensor], Tensor]:
    """Fuse weights of [out, in] into one CPU linear function for a decoding step, [rows, in] to [rows, total out].

    The weights are copied once into the kernel's preferred layout. An ordinary product repacks its weight in every
    call, which is a large part of its work when there are few rows.
    """
    fused = torch.cat(list(weights)) if len(weights) > 1 else weights[0]  # [total out, in]
    is_small = max(weight.numel() for weight in weights) < _FEWEST_WEIGHTS
    if is_small or not torch.backends.mkldnn.is_available():
        return _matmul_function(fused.T.contiguous(), bias)
    packed = torch.ops.mkldnn._reorder_linear_weight(fused, _USUAL_ROWS)
    return lambda inputs: torch.ops.mkldnn._linear_pointwise(inputs, packed, bias, "none", [], "")


def _matmul_function(matrix: Tensor, bias: Tensor | None) -> Callable[[Tensor], Tensor]:
    """Return a function that computes `inputs @ matrix + bias` in one call, for a `matrix` of [in, out]."""
    if bias is None:
        return lambda inputs: torch.mm(inputs, matrix)
    return lambda inputs: torch.addmm(bias, inputs, matrix)


class _OneDnnLinearFunction(torch.autograd.Function):
    """A linear layer's product through oneDNN, whose operator has no backward pass of its own."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """Compute `inputs @ weight.T + bias`, saving the inputs only if the weight needs a gradient."""
        weight_needs_grad = ctx.needs_input_grad[1]
        ctx.save_for_backward(inputs if weight_needs_grad else None, weight)
        return times_transposed(inputs, weight, bias)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        """Return the gradients of the inputs, the weight and the bias, with `None` for any that is not needed."""
        inputs, weight = ctx.saved_tensors
        inputs_need_grad, weight_needs_grad, bias_needs_grad = ctx.needs_input_grad
        grad_output = gradients[0]  # [..., out]
        grad_rows = grad_output.flatten(0, -2)  # [rows, out]

        grad_inputs = times_transposed(grad_output, weight.T) if inputs_need_grad else None
        # This product uses torch's default, since oneDNN would first copy the transposed rows.
        grad_weight = grad_rows.T @ inputs.flatten(0, -2) if weight_needs_grad else None
        grad_bias = grad_rows.sum(0) if bias_needs_grad else None
        return grad_inputs, grad_weight, grad_bias


class _OneDnnLinear(nn.Linear):
    """An `nn.Linear` that multiplies through oneDNN whenever its input suits that."""

    def forward(self, input: Tensor) -> Tensor:
        """Apply the layer, from [..., in_features] to [..., out_features]."""
        if input.ndim < 2 or not _suits_onednn(input, self.weight):
            return super().forward(input)
        if torch.is_grad_enabled():
            return _OneDnnLinearFunction.apply(input, self.weight, self.bias)
        return times_transposed(input, self.weight, self.bias)


def is_plain_linear(module: nn.Module) -> bool:
    """Return whether a module is an ordinary `nn.Linear`, and not a subclass that computes something else."""
    return type(module) in (nn.Linear, _OneDnnLinear)


def speed_up_linear_layers(model: nn.Module) -> None:
    """Switch a model's CPU `nn.Linear` layers to oneDNN in place, if that is faster on this processor."""
    if not _onednn_is_faster():
        return
    for module in model.modules():
        if type(module) is nn.Linear and module.weight.is_cpu:
            module.__class__ = _OneDnnLinear
