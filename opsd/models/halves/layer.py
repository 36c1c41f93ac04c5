"""A layer of Llama's kind: a mixer and then an MLP, each after a norm and added to its input.

The mixer is attention, or a gated delta net. What it does between tokens depends on how they are packed or cached,
and is left to the caller. All else treats each token alone, on [tokens, hidden], and so compiles once for any packing.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import silu

from opsd.models.halves.operations import Normalizer, Projection, Projections, rotate


class Projected(NamedTuple):
    """The first half's result."""

    inputs: tuple[Tensor, ...]  # attention's query, key and value as [tokens, heads, dim], or what a recurrence scans
    gate: Tensor | None  # for the second half


@dataclass(frozen=True, eq=False)
class SeparateHeads:
    """Makes attention's inputs from the weights as the model stores them."""

    projections: Projections  # query, key and value
    query_norm: Normalizer | None
    key_norm: Normalizer | None
    dim: int
    is_gated: bool  # each head's query is then followed by its gate

    def __call__(self, states: Tensor, cos: Tensor, signed_sin: Tensor) -> Projected:
        query, key, value = (part.unflatten(1, (-1, self.dim)) for part in self.projections(states))
        gate = None
        if self.is_gated:
            query, gate = query.unflatten(1, (-1, 2)).unbind(2)
            gate = gate.contiguous()
        if self.query_norm is not None and self.key_norm is not None:
            query = self.query_norm(query)
            key = self.key_norm(key)
        return Projected((rotate(query, cos, signed_sin), rotate(key, cos, signed_sin), value), gate)


@dataclass(frozen=True, eq=False)
class JoinedHeads:
    """Makes attention's inputs in one product, and norms and rotates the queries and keys together."""

    projection: Projection  # gives the heads of the queries, keys, values and gates, in that order
    norm: Normalizer | None  # with a row for each head of the queries and keys
    dim: int
    heads: int
    key_heads: int
    is_gated: bool

    def __call__(self, states: Tensor, cos: Tensor, signed_sin: Tensor) -> Projected:
        counts = [self.heads + self.key_heads, self.key_heads]
        if self.is_gated:
            counts.append(self.heads)
        projected = self.projection(states).view(states.shape[0], -1, self.dim)
        rotated, value, *gates = projected.split_with_sizes(counts, 1)
        if self.norm is not None:
            rotated = self.norm(rotated)
        query, key = rotate(rotated, cos, signed_sin).split_with_sizes([self.heads, self.key_heads], 1)
        return Projected((query, key, value), gates[0] if gates else None)


@dataclass(frozen=True, eq=False)
class AttentionOutput:
    projection: Projection

    def __call__(self, attended: Tensor, gate: Tensor | None) -> Tensor:
        if gate is not None:
            attended = attended * gate.sigmoid()
        return self.projection(attended.flatten(1))


@dataclass(frozen=True, eq=False)
class DeltaNetInput:
    projections: Projections  # the convolution's inputs, the decay, beta and the gate

    def __call__(self, states: Tensor, cos: Tensor, signed_sin: Tensor) -> Projected:
        mixed, decay, beta, gate = self.projections(states)
        return Projected((torch.cat([mixed, decay, beta], 1),), gate)


@dataclass(frozen=True, eq=False)
class DeltaNetOutput:
    norm: Normalizer  # of each head
    dim: int
    projection: Projection

    def __call__(self, scanned: Tensor, gate: Tensor | None) -> Tensor:
        assert gate is not None
        normed = self.norm(scanned.unflatten(1, (-1, self.dim)))
        return self.projection(normed.flatten(1) * silu(gate))


@dataclass(frozen=True, eq=False)
class Mlp:
    widen: Projections  # gate and up
    narrow: Projection

    def __call__(self, states: Tensor) -> Tensor:
        gate, up = self.widen(states)
        return self.narrow(silu(gate) * up)


@dataclass(frozen=True, eq=False)
class Layer:
    mixer_norm: Normalizer
    mixer_input: Callable[[Tensor, Tensor, Tensor], Projected]
    mixer_output: Callable[[Tensor, Tensor | None], Tensor]
    mlp_norm: Normalizer
    mlp: Mlp | None  # None for a mixture of experts, or any other that must run as its own module


def first_half(layer: Layer, hidden: Tensor, cos: Tensor, signed_sin: Tensor) -> Projected:
    """Run a layer up to its attention or recurrence."""
    return layer.mixer_input(layer.mixer_norm(hidden), cos, signed_sin)


def second_half(layer: Layer, hidden: Tensor, mixed: Tensor, gate: Tensor | None) -> tuple[Tensor, Tensor]:
    """Run a layer on from its attention or recurrence, and return two tensors whose sum is its output.

    Where `layer.mlp` is None, the second has yet to go through the model's own MLP.
    """
    hidden = _sum(hidden, layer.mixer_output(mixed, gate))
    normed = layer.mlp_norm(hidden)
    if layer.mlp is None:
        return hidden, normed
    return hidden, layer.mlp(normed)


def _sum(hidden: Tensor, product: Tensor) -> Tensor:
    if not torch.compiler.is_compiling():
        return hidden + product
    # The cast keeps the sum in the next norm's kernel. Inductor would give it to the product, at the cost of a copy.
    return (hidden + product.float()).to(hidden.dtype)
