"""A Llama-style decoder layer as pure functions: a mixer and then an MLP, each after a norm and with a residual sum.

The mixer is attention or a gated delta net. How it mixes tokens depends on how they are packed or cached, so that step
is left to the caller, between `first_half` and `second_half`. Everything else treats each token of [tokens, hidden]
alone, and so compiles once for any packing.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import silu

from opsd.models.halves.operations import Normalizer, Projection, Projections, apply_rotary


class Projected(NamedTuple):
    """The result of a layer's first half.

    Attributes:
        inputs: For attention, the query, key and value, each [tokens, heads, dim]. For a gated delta net, the one
            tensor that it scans, [tokens, channels].
        gate: The gate on the mixer's output, which the second half applies, or `None` if the layer has none.
    """

    inputs: tuple[Tensor, ...]
    gate: Tensor | None


@dataclass(frozen=True, eq=False)
class SeparateQkv:
    """The input side of attention, with separate query, key and value weights, as the model stores them."""

    projections: Projections  # query, key and value
    query_norm: Normalizer | None
    key_norm: Normalizer | None
    head_dim: int
    is_gated: bool  # whether the query projection also produces a gate after each head's query

    def __call__(self, states: Tensor, cos: Tensor, signed_sin: Tensor) -> Projected:
        """Project [tokens, hidden] to a query, key and value of [tokens, heads, dim], normalized and rotated."""
        query, key, value = self.projections(states)
        query = query.unflatten(1, (-1, self.head_dim))  # [tokens, heads, dim], with twice the heads if gated
        key = key.unflatten(1, (-1, self.head_dim))  # [tokens, key heads, dim]
        value = value.unflatten(1, (-1, self.head_dim))

        gate = None
        if self.is_gated:
            query, gate = query.unflatten(1, (-1, 2)).unbind(2)  # each [tokens, heads, dim]
            gate = gate.contiguous()
        if self.query_norm is not None and self.key_norm is not None:
            query = self.query_norm(query)
            key = self.key_norm(key)

        query = apply_rotary(query, cos, signed_sin)
        key = apply_rotary(key, cos, signed_sin)
        return Projected((query, key, value), gate)


@dataclass(frozen=True, eq=False)
class FusedQkv:
    """The input side of attention in few operations: one product, and one norm and rotation for queries and keys."""

    projection: Projection  # produces the heads of the queries, keys, values and any gates, in that order
    norm: Normalizer | None  # with a gain for each head of the queries and keys
    head_dim: int
    heads: int
    key_heads: int
    is_gated: bool

    def __call__(self, states: Tensor, cos: Tensor, signed_sin: Tensor) -> Projected:
        """Project [tokens, hidden] to a query, key and value of [tokens, heads, dim], normalized and rotated."""
        head_counts = [self.heads + self.key_heads, self.key_heads]
        if self.is_gated:
            head_counts.append(self.heads)
        projected = self.projection(states).view(states.shape[0], -1, self.head_dim)  # [tokens, all heads, dim]
        query_and_key, value, *gates = projected.split_with_sizes(head_counts, 1)

        if self.norm is not None:
            query_and_key = self.norm(query_and_key)
        query_and_key = apply_rotary(query_and_key, cos, signed_sin)
        query, key = query_and_key.split_with_sizes([self.heads, self.key_heads], 1)
        gate = gates[0] if self.is_gated else None
        return Projected((query, key, value), gate)


@dataclass(frozen=True, eq=False)
class AttentionOutput:
    """The output side of attention: an optional sigmoid gate, and the output projection."""

    projection: Projection

    def __call__(self, attended: Tensor, gate: Tensor | None) -> Tensor:
        """Gate attention's output, [tokens, heads, dim], if there is a `gate`, and project it to [tokens, hidden]."""
        if gate is not None:
            attended = attended * gate.sigmoid()
        return self.projection(attended.flatten(1))


@dataclass(frozen=True, eq=False)
class DeltaNetInput:
    """The input side of a gated delta net."""

    projections: Projections  # the concatenated query, key and value, the decay, beta, and the output gate

    def __call__(self, states: Tensor, cos: Tensor, signed_sin: Tensor) -> Projected:
        """Project [tokens, hidden] to a gated delta net's scan input and output gate. It uses no rotary embedding."""
        qkv, decay, beta, gate = self.projections(states)
        scan_input = torch.cat([qkv, decay, beta], 1)  # [tokens, channels + 2 * heads]
        return Projected((scan_input,), gate)


@dataclass(frozen=True, eq=False)
class DeltaNetOutput:
    """The output side of a gated delta net: a norm of each head, a SiLU gate, and the output projection."""

    norm: Normalizer
    head_dim: int
    projection: Projection

    def __call__(self, scanned: Tensor, gate: Tensor | None) -> Tensor:
        """Normalize and gate a delta net's scan output, [tokens, heads * dim], and project it to [tokens, hidden]."""
        assert gate is not None
        normed = self.norm(scanned.unflatten(1, (-1, self.head_dim)))  # [tokens, heads, dim]
        return self.projection(normed.flatten(1) * silu(gate))


@dataclass(frozen=True, eq=False)
class Mlp:
    """A SwiGLU MLP."""

    gate_and_up: Projections
    down: Projection

    def __call__(self, states: Tensor) -> Tensor:
        """Apply the SwiGLU MLP, from [tokens, hidden] to the same shape."""
        gate, up = self.gate_and_up(states)  # each [tokens, intermediate]
        return self.down(silu(gate) * up)


@dataclass(frozen=True, eq=False)
class FunctionalLayer:
    """A decoder layer's weights, as callables of plain tensors. The "mixer" is its attention or gated delta net."""

    mixer_norm: Normalizer
    mixer_input: Callable[[Tensor, Tensor, Tensor], Projected]
    mixer_output: Callable[[Tensor, Tensor | None], Tensor]
    mlp_norm: Normalizer
    mlp: Mlp | None  # None for MoE, or any other MLP that must run as transformers' own module


def first_half(layer: FunctionalLayer, hidden: Tensor, cos: Tensor, signed_sin: Tensor) -> Projected:
    """Run a decoder layer up to its attention or recurrence: the input norm, the projections and the rotary embedding.

    `hidden` is [tokens, hidden], and `cos` and `signed_sin` are [tokens, 1, rotary width].
    """
    return layer.mixer_input(layer.mixer_norm(hidden), cos, signed_sin)


def second_half(layer: FunctionalLayer, hidden: Tensor, mixed: Tensor, gate: Tensor | None) -> tuple[Tensor, Tensor]:
    """Run a decoder layer from after its attention or recurrence: the output projection, a residual sum and the MLP.

    Args:
        layer: The layer's weights.
        hidden: The layer's input, [tokens, hidden].
        mixed: The output of attention, [tokens, heads, dim], or of the recurrence, [tokens, heads * dim].
        gate: The gate from `first_half`, in the shape of `mixed`, if there is one.

    Returns:
        The residual stream and the MLP's output, each [tokens, hidden], whose sum is the layer's output. If `layer.mlp`
        is `None`, the second is the MLP's input instead, and the caller must run transformers' MLP on it.
    """
    hidden = _add_residual(hidden, layer.mixer_output(mixed, gate))
    normed = layer.mlp_norm(hidden)
    if layer.mlp is None:
        return hidden, normed
    return hidden, layer.mlp(normed)


def _add_residual(hidden: Tensor, mixer_output: Tensor) -> Tensor:
    """Add the mixer's output to the residual stream, both [tokens, hidden], in the form that compiles best."""
    if not torch.compiler.is_compiling():
        return hidden + mixer_output
    # The cast keeps the sum in the next norm's kernel. Inductor would otherwise fuse it into the preceding matrix
    # product, at the cost of a copy.
    return (hidden + mixer_output.float()).to(hidden.dtype)
