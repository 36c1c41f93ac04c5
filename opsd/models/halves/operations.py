"""The projections and norms that a layer is made of, as plain tensors that `torch.compile` takes as inputs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import linear

from opsd.models.layers.quantized_weight import QuantizedWeight

Normalizer = Callable[[Tensor], Tensor]
Projection = Callable[[Tensor], Tensor]
Projections = Callable[[Tensor], Sequence[Tensor]]  # of one input


@dataclass(frozen=True, eq=False)
class Adapter:
    """LoRA's factors, which add `scale * up @ down` to a weight."""

    down: Tensor
    up: Tensor
    scale: float

    def __call__(self, inputs: Tensor) -> Tensor:
        return linear(linear(inputs, self.down) * self.scale, self.up)


@dataclass(frozen=True, eq=False)
class Linear:
    weight: Tensor
    bias: Tensor | None
    adapter: Adapter | None = None

    def __call__(self, inputs: Tensor) -> Tensor:
        outputs = linear(inputs, self.weight, self.bias)
        return outputs if self.adapter is None else outputs + self.adapter(inputs)

    def merged_weight(self) -> Tensor:
        """Return the weight with its adapter added, which is a new tensor if there is an adapter."""
        if self.adapter is None:
            return self.weight
        return torch.addmm(self.weight, self.adapter.up, self.adapter.down, alpha=self.adapter.scale)


@dataclass(frozen=True, eq=False)
class QuantizedLinear:
    weight: QuantizedWeight
    bias: Tensor | None
    adapter: Adapter | None = None

    def __call__(self, inputs: Tensor) -> Tensor:
        outputs = self.weight.multiply(inputs)
        if self.bias is not None:
            outputs = outputs + self.bias
        return outputs if self.adapter is None else outputs + self.adapter(inputs)


@dataclass(frozen=True, eq=False)
class Separate:
    """Projections of one input, each a product of its own."""

    parts: tuple[Projection, ...]

    def __call__(self, inputs: Tensor) -> Sequence[Tensor]:
        return [part(inputs) for part in self.parts]


@dataclass(frozen=True, eq=False)
class Joined:
    """Projections of one input, in one product."""

    whole: Projection
    widths: tuple[int, ...]

    def __call__(self, inputs: Tensor) -> Sequence[Tensor]:
        return self.whole(inputs).split_with_sizes(self.widths, 1)


@dataclass(frozen=True, eq=False)
class Norm:
    """RMSNorm over the last axis. The weight may have a row for each head."""

    weight: Tensor
    epsilon: float
    adds_one: bool  # Qwen3.5 stores the gain less one

    def __call__(self, states: Tensor) -> Tensor:
        if torch.compiler.is_compiling():
            wide = states.float()
            normed = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + self.epsilon)
            return self._with_gain(normed).to(states.dtype)
        if self.adds_one or self.weight.ndim > 1:
            return self._with_gain(torch.rms_norm(states, states.shape[-1:], None, self.epsilon))
        return torch.rms_norm(states, states.shape[-1:], self.weight, self.epsilon)

    def _with_gain(self, normed: Tensor) -> Tensor:
        if self.adds_one:
            return normed + normed * self.weight
        return normed * self.weight


@dataclass(frozen=True, eq=False)
class CpuNorm:
    """A `Norm` for float32 without gradient. A CPU has no fused kernel, and torch's own steps take twice as long."""

    gain: Tensor  # both are multiplied by the root of the width, which turns a mean of squares into their sum
    root_of_epsilon: Tensor

    @classmethod
    def of(cls, norm: Norm) -> Self:
        width = norm.weight.shape[-1]
        gain = norm.weight + 1 if norm.adds_one else norm.weight
        return cls(gain * width**0.5, gain.new_tensor((norm.epsilon * width) ** 0.5))

    def __call__(self, states: Tensor) -> Tensor:
        length = torch.linalg.vector_norm(states, dim=-1, keepdim=True)
        return torch.div(states, length.hypot_(self.root_of_epsilon)).mul_(self.gain)


def signed(sin: Tensor) -> Tensor:
    """Negate the first half of the rotary embedding's sines, as `rotate` needs them."""
    first, second = sin.chunk(2, -1)
    return torch.cat([-first, second], -1)


def rotate(states: Tensor, cos: Tensor, signed_sin: Tensor) -> Tensor:
    """Apply the rotary embedding, [tokens, 1, width], to the first `width` dimensions of [tokens, heads, dim]."""
    width = cos.shape[-1]
    if width < states.shape[-1]:
        return torch.cat([rotate(states[..., :width], cos, signed_sin), states[..., width:]], -1)
    return torch.addcmul(states * cos, states.roll(width // 2, -1), signed_sin)
