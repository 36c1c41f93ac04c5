"""The projections and norms of a layer, as dataclasses of plain tensors that `torch.compile` accepts as inputs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import linear

from opsd.models.layers.quantized_weight import QuantizedWeight

Normalizer = Callable[[Tensor], Tensor]
Projection = Callable[[Tensor], Tensor]  # from [tokens, in] to [tokens, out]
Projections = Callable[[Tensor], Sequence[Tensor]]  # several projections of one input


@dataclass(frozen=True, eq=False)
class LoraFactors:
    """A LoRA adapter, which adds `scale * up @ down` to a weight."""

    down: Tensor  # [rank, in]
    up: Tensor  # [out, rank]
    scale: float

    def __call__(self, inputs: Tensor) -> Tensor:
        """Compute the adapter's addition to a layer's output, from [tokens, in] to [tokens, out]."""
        return linear(linear(inputs, self.down) * self.scale, self.up)


@dataclass(frozen=True, eq=False)
class Linear:
    """A linear layer with an optional LoRA adapter."""

    weight: Tensor  # [out, in]
    bias: Tensor | None  # [out]
    adapter: LoraFactors | None = None

    def __call__(self, inputs: Tensor) -> Tensor:
        """Apply the weight, the bias and any adapter, from [tokens, in] to [tokens, out]."""
        outputs = linear(inputs, self.weight, self.bias)
        return outputs if self.adapter is None else outputs + self.adapter(inputs)

    def merged_weight(self) -> Tensor:
        """Return the weight, [out, in], with its LoRA adapter added. It is a new tensor only if there is an adapter."""
        if self.adapter is None:
            return self.weight
        return torch.addmm(self.weight, self.adapter.up, self.adapter.down, alpha=self.adapter.scale)


@dataclass(frozen=True, eq=False)
class QuantizedLinear:
    """A linear layer with a quantized weight, and an optional LoRA adapter."""

    weight: QuantizedWeight
    bias: Tensor | None  # [out]
    adapter: LoraFactors | None = None

    def __call__(self, inputs: Tensor) -> Tensor:
        """Apply the quantized weight, the bias and any adapter, from [tokens, in] to [tokens, out]."""
        outputs = self.weight.multiply(inputs)
        if self.bias is not None:
            outputs = outputs + self.bias
        return outputs if self.adapter is None else outputs + self.adapter(inputs)


@dataclass(frozen=True, eq=False)
class SeparateProjections:
    """Several projections of one input, each computed by its own matrix product."""

    projections: tuple[Projection, ...]

    def __call__(self, inputs: Tensor) -> Sequence[Tensor]:
        """Apply each projection to [tokens, in], and return their outputs in order."""
        return [projection(inputs) for projection in self.projections]


@dataclass(frozen=True, eq=False)
class FusedProjections:
    """Several projections of one input, computed by one matrix product with their concatenated weights."""

    projection: Projection
    widths: tuple[int, ...]  # the output features of each

    def __call__(self, inputs: Tensor) -> Sequence[Tensor]:
        """Apply the fused projection to [tokens, in], and split its output into one [tokens, width] for each part."""
        return self.projection(inputs).split_with_sizes(self.widths, 1)


@dataclass(frozen=True, eq=False)
class Norm:
    """RMSNorm over the last axis."""

    weight: Tensor  # [width], or [heads, width] for a separate gain for each head
    epsilon: float
    adds_one: bool  # whether the gain is 1 + weight, as in Qwen3.5

    def __call__(self, states: Tensor) -> Tensor:
        """Apply RMSNorm to [..., width], in elementary operations when compiling and with torch's kernel otherwise."""
        if torch.compiler.is_compiling():
            float_states = states.float()
            normed = float_states * torch.rsqrt(float_states.square().mean(-1, keepdim=True) + self.epsilon)
            return self._apply_gain(normed).to(states.dtype)
        if self.adds_one or self.weight.ndim > 1:  # torch's kernel cannot apply such a gain
            return self._apply_gain(torch.rms_norm(states, states.shape[-1:], None, self.epsilon))
        return torch.rms_norm(states, states.shape[-1:], self.weight, self.epsilon)

    def _apply_gain(self, normed: Tensor) -> Tensor:
        """Multiply normalized states by the learned gain, which is `weight`, or `1 + weight` if `adds_one` is set."""
        if self.adds_one:
            return normed + normed * self.weight
        return normed * self.weight


@dataclass(frozen=True, eq=False)
class CpuNorm:
    """RMSNorm in few operations, for float32 on a CPU without gradient. There, torch's own takes twice as long.

    It uses `x / sqrt(mean(x**2) + eps) = sqrt(width) * x / hypot(norm(x), sqrt(width * eps))`.
    """

    gain: Tensor  # the norm's gain times sqrt(width)
    root_of_epsilon: Tensor  # sqrt(width * eps), a scalar

    @classmethod
    def of(cls, norm: Norm) -> Self:
        """Build the CPU form of an RMSNorm, by folding the square root of its width into its gain and epsilon."""
        width = norm.weight.shape[-1]
        gain = norm.weight + 1 if norm.adds_one else norm.weight
        return cls(gain * width**0.5, gain.new_tensor((norm.epsilon * width) ** 0.5))

    def __call__(self, states: Tensor) -> Tensor:
        """Apply RMSNorm to [..., width], by dividing each vector by its L2 length with epsilon folded in."""
        length = torch.linalg.vector_norm(states, dim=-1, keepdim=True)  # [..., 1]
        return torch.div(states, length.hypot_(self.root_of_epsilon)).mul_(self.gain)


def sign_sines(sin: Tensor) -> Tensor:
    """Negate the first half of the rotary embedding's sines, [..., width], which is the form `apply_rotary` needs."""
    lower_half, upper_half = sin.chunk(2, -1)
    return torch.cat([-lower_half, upper_half], -1)


def apply_rotary(states: Tensor, cos: Tensor, signed_sin: Tensor) -> Tensor:
    """Apply the rotary position embedding to queries or keys of [tokens, heads, dim].

    `cos` and `signed_sin` are [tokens, 1, width], and only the first `width` dimensions are rotated. The first half of
    `signed_sin` is negated, so that a `roll` can replace transformers' `rotate_half`.
    """
    width = cos.shape[-1]
    if width < states.shape[-1]:
        rotated = apply_rotary(states[..., :width], cos, signed_sin)
        return torch.cat([rotated, states[..., width:]], -1)
    return torch.addcmul(states * cos, states.roll(width // 2, -1), signed_sin)
