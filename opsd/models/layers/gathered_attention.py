"""Carries out an `AttentionPlan`, forwards and backwards, in a number of operations that no packing changes.

Where the plan has two calls, a softmax over both sets of keys is the mean of the two outputs, weighted by their
log-sum-exps (Hydragen, Juravsky et al., 2024).
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, pad

from opsd.models.layers.attention_backends import backend_for
from opsd.models.layers.attention_kernels import Sequences, joined, merged
from opsd.models.layers.attention_plan import AttentionPlan, KernelCall


class Selection:
    """Some of the tokens of [1, heads, tokens, ...], in any order and any number of times."""

    def __init__(self, indices: np.ndarray, tokens: int, device: torch.device) -> None:
        self._indices = indices
        self._tokens = tokens
        self._device = device
        self._is_range = bool((np.diff(indices) == 1).all())
        self.is_everything = self._is_range and len(indices) == tokens

    @cached_property
    def index(self) -> slice | Tensor:
        if self._is_range:
            return slice(int(self._indices[0]), int(self._indices[-1]) + 1)
        return self._send(self._indices)

    def take(self, states: Tensor) -> Tensor:
        if self.is_everything:
            return states
        if isinstance(self.index, slice):
            return states[:, :, self.index]
        return states.transpose(1, 2).index_select(1, self.index).transpose(1, 2)

    def add_up(self, taken: Tensor) -> Tensor:
        """Return, for each of all the tokens, the sum of its places in `taken`. This is the gradient of `take`."""
        if self.is_everything:
            return taken
        by_token = taken[0].transpose(0, 1)
        if isinstance(self.index, slice):
            sums = pad(by_token, (0, 0, 0, 0, self.index.start, self._tokens - self.index.stop))
        else:
            # Unlike `index_add`, this adds bfloat16 in float32, and in the same order every time.
            places, starts = self._places
            sums = embedding_bag(places, by_token.flatten(1), starts, mode="sum").unflatten(1, by_token.shape[1:])
        return sums.transpose(0, 1)[None]

    @cached_property
    def _places(self) -> tuple[Tensor, Tensor]:
        """The selection's places, sorted by their tokens, and where each token's start."""
        counts = np.bincount(self._indices, minlength=self._tokens)
        return self._send(self._indices.argsort(kind="stable")), self._send(counts.cumsum() - counts)

    def _send(self, values: np.ndarray) -> Tensor:
        return torch.from_numpy(values).to(self._device, non_blocking=True)


@dataclass(frozen=True)
class _Call:
    """A `KernelCall` on a device."""

    queries: Selection
    keys: Selection
    sequences: Sequences

    @classmethod
    def of(cls, call: KernelCall, queries: int, rows: int, causal: bool, device: torch.device) -> "_Call":
        sequences = Sequences(call.query_lengths, call.key_lengths, causal)
        return cls(Selection(call.queries, queries, device), Selection(call.rows, rows, device), sequences)


class GatheredAttention:
    """Attention by one plan, for every layer that has it. Its indices go to the device once."""

    def __init__(self, plan: AttentionPlan, tokens: int, rows: int, device: torch.device) -> None:
        self._causal = _Call.of(plan.causal, tokens, rows, True, device)
        self._shared = plan.shared and _Call.of(plan.shared, len(plan.causal.queries), rows, False, device)

    def __call__(self, query: Tensor, keys: Sequence[Tensor], values: Sequence[Tensor], scale: float) -> Tensor:
        """Attend to the keys and values, which come in parts. A token that the plan gives no query gets zeros."""
        return _Attend.apply(self._causal, self._shared, scale, query, *keys, *values)


class _Attend(torch.autograd.Function):
    """Keeps no gathered copy for the backward pass, which gathers again.

    Nor could autograd be left to merge two calls: the kernels' backward passes ignore a gradient in the log-sum-exp.
    """

    @staticmethod
    def forward(ctx: Any, causal: _Call, shared: _Call | None, scale: float, query: Tensor, *parts: Tensor) -> Tensor:
        backend = backend_for(query)
        keys, values = _keys_and_values(parts)
        query = causal.queries.take(query)
        output, lse = backend.forward(query, causal.keys.take(keys), causal.keys.take(values), causal.sequences, scale)
        if shared:
            readers = shared.queries
            inputs = readers.take(query), shared.keys.take(keys), shared.keys.take(values)
            over_shared = backend.forward(*inputs, shared.sequences, scale)
            over_both = merged((readers.take(output), readers.take(lse)), over_shared)
            output[:, :, readers.index], lse[:, :, readers.index] = over_both
        ctx.save_for_backward(query, output, lse, *parts)
        ctx.causal = causal
        ctx.shared = shared
        ctx.scale = scale
        return causal.queries.add_up(output)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        query, output, lse, *parts = ctx.saved_tensors
        backend = backend_for(query)
        keys, values = _keys_and_values(parts)
        gradient = ctx.causal.queries.take(gradients[0])

        def through(call: _Call, gradient: Tensor, query: Tensor, output: Tensor, lse: Tensor) -> list[Tensor]:
            states = query, call.keys.take(keys), call.keys.take(values)
            for_query, *for_states = backend.backward(gradient, *states, output, lse, call.sequences, ctx.scale)
            return [for_query, *map(call.keys.add_up, for_states)]

        for_query, for_keys, for_values = through(ctx.causal, gradient, query, output, lse)
        if ctx.shared:
            readers = ctx.shared.queries
            by_shared = through(ctx.shared, *map(readers.take, (gradient, query, output, lse)))
            for_query[:, :, readers.index] += by_shared[0]
            for_keys += by_shared[1]
            for_values += by_shared[2]
        lengths = [part.shape[2] for part in parts[: len(parts) // 2]]
        for_parts = *for_keys.split(lengths, dim=2), *for_values.split(lengths, dim=2)
        return None, None, None, ctx.causal.queries.add_up(for_query), *for_parts


def _keys_and_values(parts: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Join the first half of `parts` into the keys, and the second into the values."""
    half = len(parts) // 2
    return joined(parts[:half]), joined(parts[half:])
