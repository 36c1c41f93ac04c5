"""Executing an `AttentionPlan`, forward and backward, in a number of operations that is independent of the packing.

Where the plan has two calls, attention over both sets of keys is the mean of the two outputs, weighted by their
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
from opsd.models.layers.attention_kernels import Gradients, Sequences, concat_tokens, merge_attention
from opsd.models.layers.attention_plan import AttentionPlan, KernelCall


class TokenSelection:
    """A gather along the token axis of [1, heads, tokens, ...], which may reorder and repeat tokens, and its gradient.

    A contiguous range of tokens is taken as a view, and needs no indices on the device.
    """

    def __init__(self, indices: np.ndarray, token_count: int, device: torch.device) -> None:
        """Select the tokens at `indices` from tensors that have `token_count` tokens and are on `device`."""
        self._indices = indices
        self._token_count = token_count
        self._device = device
        self._is_range = bool((np.diff(indices) == 1).all())
        self._is_identity = self._is_range and len(indices) == token_count

    @cached_property
    def index(self) -> slice | Tensor:
        """The selected tokens, as a slice if they are contiguous, and otherwise as indices on the device."""
        if self._is_range:
            return slice(int(self._indices[0]), int(self._indices[-1]) + 1)
        return self._to_device(self._indices)

    def gather(self, states: Tensor) -> Tensor:
        """Select tokens from [1, heads, tokens, ...], giving [1, heads, selected, ...]."""
        if self._is_identity:
            return states
        if isinstance(self.index, slice):
            return states[:, :, self.index]
        return states.transpose(1, 2).index_select(1, self.index).transpose(1, 2)  # tokens stay outermost in memory

    def scatter_add(self, selected: Tensor) -> Tensor:
        """Sum the entries of [1, heads, selected, dim] into the tokens that they came from: [1, heads, tokens, dim].

        Tokens that were not selected get zeros. This is the gradient of `gather`.
        """
        if self._is_identity:
            return selected
        entries = selected[0].transpose(0, 1)  # [selected, heads, dim]
        if isinstance(self.index, slice):
            tokens_after = self._token_count - self.index.stop
            sums = pad(entries, (0, 0, 0, 0, self.index.start, tokens_after))
        else:
            # Unlike `index_add`, `embedding_bag` accumulates bfloat16 in float32, and in a deterministic order.
            entry_order, bag_offsets = self._bags
            sums = embedding_bag(entry_order, entries.flatten(1), bag_offsets, mode="sum")  # [tokens, heads * dim]
            sums = sums.unflatten(1, entries.shape[1:])
        return sums.transpose(0, 1)[None]

    @cached_property
    def _bags(self) -> tuple[Tensor, Tensor]:
        """The inputs of `embedding_bag` that collect each token's selected entries in one bag.

        They are the entries sorted by token, [selected], and the offset at which each token's entries start, [tokens].
        """
        counts = np.bincount(self._indices, minlength=self._token_count)
        entry_order = self._indices.argsort(kind="stable")
        bag_offsets = counts.cumsum() - counts
        return self._to_device(entry_order), self._to_device(bag_offsets)

    def _to_device(self, values: np.ndarray) -> Tensor:
        """Copy an array to the device without blocking the host."""
        return torch.from_numpy(values).to(self._device, non_blocking=True)


@dataclass(frozen=True)
class _DeviceCall:
    """A `KernelCall` whose indices are ready to gather from tensors on a device."""

    queries: TokenSelection
    keys: TokenSelection
    sequences: Sequences

    @classmethod
    def of(
        cls, call: KernelCall, query_count: int, key_count: int, causal: bool, device: torch.device
    ) -> "_DeviceCall":
        """Prepare `call` to gather from `query_count` queries and `key_count` keys on `device`."""
        return cls(
            queries=TokenSelection(call.query_indices, query_count, device),
            keys=TokenSelection(call.key_rows, key_count, device),
            sequences=Sequences(call.query_lengths, call.key_lengths, causal),
        )


class GatheredAttention:
    """Differentiable attention that follows one `AttentionPlan`. Layers share it, so its indices are uploaded once."""

    def __init__(self, plan: AttentionPlan, token_count: int, key_count: int, device: torch.device) -> None:
        """Prepare `plan` for a sequence of `token_count` tokens, with `key_count` keys including any cached ones."""
        self._causal = _DeviceCall.of(plan.causal, token_count, key_count, causal=True, device=device)
        self._shared = None
        if plan.shared is not None:
            query_count = len(plan.causal.query_indices)
            self._shared = _DeviceCall.of(plan.shared, query_count, key_count, causal=False, device=device)

    def __call__(self, query: Tensor, keys: Sequence[Tensor], values: Sequence[Tensor], scale: float) -> Tensor:
        """Compute one layer's attention as the plan prescribes.

        Args:
            query: The queries, [1, heads, tokens, dim].
            keys: The keys, as parts of [1, key heads, length, dim] that are concatenated along the length.
            values: The values, in the same parts.
            scale: The factor on the scores, before the softmax.

        Returns:
            The output, [1, heads, tokens, dim]. It is zero for a token that the plan gives no query.
        """
        return _PlannedAttention.apply(self._causal, self._shared, scale, query, *keys, *values)


class _PlannedAttention(torch.autograd.Function):
    """Attention by one or two kernel calls, with a backward pass that gathers the keys again instead of saving copies.

    Autograd could not differentiate the merge of two calls, since the kernels ignore the gradient of the log-sum-exp.
    """

    @staticmethod
    def forward(
        ctx: Any, causal: _DeviceCall, shared: _DeviceCall | None, scale: float, query: Tensor, *parts: Tensor
    ) -> Tensor:
        """Run the causal call, merge in the call over shared prefixes if any, and return [1, heads, tokens, dim].

        `query` is [1, heads, tokens, dim]. `parts` are the parts of the keys, followed by those of the values.
        """
        backend = backend_for(query)
        keys, values = _concat_keys_and_values(parts)
        query = causal.queries.gather(query)  # [1, heads, queries, dim]
        output, lse = backend.forward(
            query, causal.keys.gather(keys), causal.keys.gather(values), causal.sequences, scale
        )

        if shared:
            sharing = shared.queries  # the queries that also attend to a shared prefix
            prefix_result = backend.forward(
                sharing.gather(query), shared.keys.gather(keys), shared.keys.gather(values), shared.sequences, scale
            )
            merged_output, merged_lse = merge_attention((sharing.gather(output), sharing.gather(lse)), prefix_result)
            output[:, :, sharing.index] = merged_output
            lse[:, :, sharing.index] = merged_lse

        ctx.save_for_backward(query, output, lse, *parts)
        ctx.causal = causal
        ctx.shared = shared
        ctx.scale = scale
        return causal.queries.scatter_add(output)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        """Return the gradients of the query and of each part of the keys and values, summed over both kernel calls."""
        query, output, lse, *parts = ctx.saved_tensors
        backend = backend_for(query)
        keys, values = _concat_keys_and_values(parts)
        grad_output = ctx.causal.queries.gather(gradients[0])  # [1, heads, queries, dim]

        def backward_call(call: _DeviceCall, grad: Tensor, q: Tensor, out: Tensor, lse: Tensor) -> Gradients:
            """Return the gradients of one call's queries, and of all keys and values."""
            k = call.keys.gather(keys)
            v = call.keys.gather(values)
            dq, dk, dv = backend.backward(grad, q, k, v, out, lse, call.sequences, ctx.scale)
            return dq, call.keys.scatter_add(dk), call.keys.scatter_add(dv)

        grad_query, grad_keys, grad_values = backward_call(ctx.causal, grad_output, query, output, lse)
        if ctx.shared:
            sharing = ctx.shared.queries  # the queries that also attend to a shared prefix
            shared_dq, shared_dk, shared_dv = backward_call(
                ctx.shared,
                sharing.gather(grad_output),
                sharing.gather(query),
                sharing.gather(output),
                sharing.gather(lse),
            )
            grad_query[:, :, sharing.index] += shared_dq
            grad_keys += shared_dk
            grad_values += shared_dv

        part_lengths = [part.shape[2] for part in parts[: len(parts) // 2]]
        grad_key_parts = grad_keys.split(part_lengths, dim=2)
        grad_value_parts = grad_values.split(part_lengths, dim=2)
        return None, None, None, ctx.causal.queries.scatter_add(grad_query), *grad_key_parts, *grad_value_parts


def _concat_keys_and_values(parts: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Concatenate the first half of `parts` into keys and the second into values, each [1, key heads, keys, dim]."""
    half = len(parts) // 2
    return concat_tokens(parts[:half]), concat_tokens(parts[half:])
