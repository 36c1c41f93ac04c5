"""Float32 matrix products through oneDNN: all on AMD processors, for which MKL is not tuned, and decoding's on any.

The choice follows the processor and is never timed, so that a resumed run rounds as the first job did.
"""

from collections.abc import Callable, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

# With a decoding step's few rows, a smaller weight does not repay the time that oneDNN takes to start.
_FEWEST_WEIGHTS = 100_000
# The rows for which oneDNN lays a weight out. The layout serves any number.
_USUAL_ROWS = 32
_COLUMNS_AT_ONCE = 4096  # few enough that the allocator reuses the memory of oneDNN's results


@cache
def _onednn_is_faster() -> bool:
    cpus = Path("/proc/cpuinfo")
    return torch.backends.mkldnn.is_available() and cpus.exists() and "AuthenticAMD" in cpus.read_text()


def _suits_onednn(first: Tensor, second: Tensor) -> bool:
    plain = all(each.is_cpu and each.dtype == torch.float32 and each.numel() for each in (first, second))
    return plain and _onednn_is_faster()


def times_transposed(first: Tensor, second: Tensor, bias: Tensor | None = None) -> Tensor:
    """`first @ second.T + bias`, for use outside autograd."""
    if _suits_onednn(first, second):
        return torch.ops.mkldnn._linear_pointwise(first, second, bias, "none", [], "")
    return nn.functional.linear(first, second, bias)


def times_transposed_into(out: Tensor, first: Tensor, second: Tensor) -> None:
    """Write the product of two matrices, `first @ second.T`, to `out`. A large new result would cost page faults."""
    if not _suits_onednn(first, second):
        torch.mm(first, second.T, out=out)
        return
    for columns, rows in zip(out.split(_COLUMNS_AT_ONCE, dim=1), second.split(_COLUMNS_AT_ONCE), strict=True):
        columns.copy_(times_transposed(first, rows))


def linear_in_place(weight: Tensor, bias: Tensor | None) -> Callable[[Tensor], Tensor]:
    """Return a layer for a decoding step's few rows, which reads `weight` where it lies."""
    if weight.numel() < _FEWEST_WEIGHTS:
        return _times(weight.T, bias)
    return partial(times_transposed, second=weight, bias=bias)


def linear_for_few_rows(weights: Sequence[Tensor], bias: Tensor | None) -> Callable[[Tensor], Tensor]:
    """Return one layer with the outputs of all `weights`, which are copied into the layout that is fastest to read.

    A product lays its weight out anew in every call, which with few rows is a large part of its work.
    """
    joined = torch.cat(list(weights)) if len(weights) > 1 else weights[0]
    if max(weight.numel() for weight in weights) < _FEWEST_WEIGHTS or not torch.backends.mkldnn.is_available():
        return _times(joined.T.contiguous(), bias)
    packed = torch.ops.mkldnn._reorder_linear_weight(joined, _USUAL_ROWS)
    return lambda inputs: torch.ops.mkldnn._linear_pointwise(inputs, packed, bias, "none", [], "")


def _times(matrix: Tensor, bias: Tensor | None) -> Callable[[Tensor], Tensor]:
    if bias is None:
        return lambda inputs: torch.mm(inputs, matrix)
    return lambda inputs: torch.addmm(bias, inputs, matrix)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(inputs if ctx.needs_input_grad[1] else None, weight)
        return times_transposed(inputs, weight, bias)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (inputs, weight), rows = ctx.saved_tensors, gradients[0].flatten(0, -2)
        for_inputs, for_weight, for_bias = ctx.needs_input_grad
        return (
            times_transposed(gradients[0], weight.T) if for_inputs else None,
            rows.T @ inputs.flatten(0, -2) if for_weight else None,  # oneDNN would first copy the rows
            rows.sum(0) if for_bias else None,
        )


class _OneDnnLinear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        if input.ndim < 2 or not _suits_onednn(input, self.weight):
            return super().forward(input)
        if torch.is_grad_enabled():
            return _Linear.apply(input, self.weight, self.bias)
        return times_transposed(input, self.weight, self.bias)


def is_plain_linear(module: nn.Module) -> bool:
    """Return whether a module is torch's linear layer, and no subclass that computes something else."""
    return type(module) in (nn.Linear, _OneDnnLinear)


def speed_up_linear_layers(model: nn.Module) -> None:
    if _onednn_is_faster():
        for module in model.modules():
            if type(module) is nn.Linear and module.weight.is_cpu:
                module.__class__ = _OneDnnLinear
