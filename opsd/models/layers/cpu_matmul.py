"""Float32 matrix products on AMD processors, through oneDNN. torch's default there, MKL, is tuned for Intel's.

The choice follows the processor and is never timed, so that a resumed run rounds as the first job did.
"""

from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

# With a decoding step's few rows, a smaller weight does not repay the time that oneDNN takes to start.
_FEWEST_WEIGHTS = 100_000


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


def linears_for_few_rows(layers: Sequence[nn.Linear]) -> Callable[[Tensor], Sequence[Tensor]]:
    """Layers that read the same input, with the weights that they now have."""
    weights: list[Tensor] = [layer.weight for layer in layers]
    biases: list[Any] = [layer.bias for layer in layers]
    if all(weight.is_cpu and weight.numel() < _FEWEST_WEIGHTS for weight in weights):
        # Starting a product costs more than these take, so they are copied into one, laid out as it is read.
        joined, widths = torch.cat(weights).T.contiguous(), list(map(len, weights))
        if all(bias is None for bias in biases):
            return lambda inputs: torch.mm(inputs, joined).split_with_sizes(widths, 1)
        bias = torch.cat(biases)
        return lambda inputs: torch.addmm(bias, inputs, joined).split_with_sizes(widths, 1)
    return lambda inputs: [times_transposed(inputs, weight, bias) for weight, bias in zip(weights, biases, strict=True)]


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


def speed_up_linear_layers(model: nn.Module) -> None:
    if _onednn_is_faster():
        for module in model.modules():
            if type(module) is nn.Linear and module.weight.is_cpu:
                module.__class__ = _OneDnnLinear
