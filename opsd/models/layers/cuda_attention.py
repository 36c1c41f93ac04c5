"""torch's two variable-length attention kernels for CUDA, each of which processes all spans in one call."""

from functools import lru_cache
from itertools import pairwise

import torch
from torch import Tensor

from opsd.models.layers.attention_kernels import Attended, Gradients, Sequences, concat_tokens

aten = torch.ops.aten

_NO_DROPOUT = 0.0
# The memory-efficient kernel's codes for its masks, and the multiple to which it pads each span's log-sum-exps.
_NO_MASK = 0
_CAUSAL_FROM_BOTTOM_RIGHT = 2
_LSE_ALIGNMENT = 32
# Its backward pass allocates scratch memory as if every span were the longest. This limits that padded size per call.
_MOST_PADDED_QUERIES = 1 << 16


class CudaFlash:
    """The `AttentionBackend` that uses FlashAttention, for bfloat16 on Ampere and later GPUs."""

    def forward(self, q: Tensor, k: Tensor, v: Tensor, sequences: Sequences, scale: float) -> Attended:
        """Return the attention output, [1, heads, queries, dim], and its log-sum-exp, [1, heads, queries]."""
        span_arguments = self._span_arguments(sequences, q.device)
        out, lse, *_ = aten._flash_attention_forward(
            _tokens_first(q),
            _tokens_first(k),
            _tokens_first(v),
            *span_arguments,
            _NO_DROPOUT,
            sequences.causal,
            False,  # return_debug_mask
            scale=scale,
        )
        return _heads_first(out), lse[None]

    def backward(
        self,
        grad: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        out: Tensor,
        lse: Tensor,
        sequences: Sequences,
        scale: float,
    ) -> Gradients:
        """Return the gradients of `q`, `k` and `v`, each [1, heads, tokens, dim], given the gradient of `out`."""
        # The kernel requires dropout's random state, but does not read it without dropout.
        rng_state = q.new_empty(2, dtype=torch.uint64)
        unused = q.new_empty(0)
        span_arguments = self._span_arguments(sequences, q.device)
        dq, dk, dv = aten._flash_attention_backward(
            _tokens_first(grad),
            _tokens_first(q),
            _tokens_first(k),
            _tokens_first(v),
            _tokens_first(out),
            lse[0].contiguous(),
            *span_arguments,
            _NO_DROPOUT,
            sequences.causal,
            rng_state,
            unused,
            scale=scale,
        )
        return _heads_first(dq), _heads_first(dk), _heads_first(dv)

    def _span_arguments(self, sequences: Sequences, device: torch.device) -> tuple[Tensor, Tensor, int, int]:
        """Return the cumulative query and key lengths, each [spans + 1], and the maximum query and key lengths."""
        query_offsets, key_offsets = sequences.offsets(device).unbind()
        # With a maximum of one query, the kernel would take its decoding path, which regroups the heads.
        max_queries = max(2, *sequences.queries)
        return query_offsets, key_offsets, max_queries, max(sequences.keys)


class CudaEfficient:
    """The `AttentionBackend` that uses torch's memory-efficient kernel, which also supports float32 and older GPUs."""

    def forward(self, q: Tensor, k: Tensor, v: Tensor, sequences: Sequences, scale: float) -> Attended:
        """Return the attention output, [1, heads, queries, dim], and its log-sum-exp, [1, heads, queries]."""
        queries, keys, values = self._kernel_inputs(q, k, v)
        out, padded_lse, *_ = aten._efficient_attention_forward(
            queries,
            keys,
            values,
            None,  # bias
            *self._span_arguments(sequences, q.device),
            _NO_DROPOUT,
            self._mask_code(sequences),
            True,  # compute_log_sumexp
            scale=scale,
        )
        span_indices, offsets_in_span = self._padded_lse_indices(sequences, q)
        lse = padded_lse[span_indices, :, offsets_in_span]  # [queries, heads]
        return out.transpose(1, 2), lse.T[None]

    def backward(
        self,
        grad: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        out: Tensor,
        lse: Tensor,
        sequences: Sequences,
        scale: float,
    ) -> Gradients:
        """Return the gradients of `q`, `k` and `v`, each [1, heads, tokens, dim], given the gradient of `out`.

        The spans are processed in batches, to bound the kernel's scratch memory.
        """
        batches = _backward_batches(sequences)
        queries_per_batch = tuple(sum(batch.queries) for batch in batches)
        keys_per_batch = tuple(sum(batch.keys) for batch in batches)
        tensors_by_batch = Sequences(queries_per_batch, keys_per_batch, False).split([grad, q, out, lse], [k, v])

        gradients = []
        for tensors, batch in zip(tensors_by_batch, batches, strict=True):
            gradients.append(self._backward_batch(tensors, batch, scale))
        query_grads, key_grads, value_grads = zip(*gradients, strict=True)
        return concat_tokens(query_grads), concat_tokens(key_grads), concat_tokens(value_grads)

    def _backward_batch(self, tensors: tuple[Tensor, ...], sequences: Sequences, scale: float) -> Gradients:
        """Run the backward kernel once on a batch of spans, and return the gradients of its `q`, `k` and `v`.

        `tensors` are the batch's slices of `grad`, `q`, `out`, `lse`, `k` and `v`, each [1, heads, tokens, ...].
        """
        grad, q, out, lse, k, v = tensors
        heads = q.shape[1]
        key_heads = k.shape[1]

        max_queries = max(sequences.queries)
        padded_length = max_queries + -max_queries % _LSE_ALIGNMENT
        padded_lse = lse.new_full((len(sequences.queries), heads, padded_length), torch.inf)
        span_indices, offsets_in_span = self._padded_lse_indices(sequences, q)
        padded_lse[span_indices, :, offsets_in_span] = lse[0].T

        unused_rng_state = torch.empty((), dtype=torch.long)  # dropout's seed and offset
        dq, dk, dv, _ = aten._efficient_attention_backward(
            _tokens_first(grad)[None],
            *self._kernel_inputs(q, k, v),
            None,  # bias
            _tokens_first(out)[None],
            *self._span_arguments(sequences, q.device),
            padded_lse,
            _NO_DROPOUT,
            unused_rng_state,
            unused_rng_state,
            self._mask_code(sequences),
            False,  # bias_requires_grad
            scale=scale,
        )
        # Each key head was repeated for its query heads, so the gradients of the repeats are summed.
        dk = dk.unflatten(2, (key_heads, -1)).sum(3)  # [1, keys, key heads, dim]
        dv = dv.unflatten(2, (key_heads, -1)).sum(3)
        return dq.transpose(1, 2), dk.transpose(1, 2), dv.transpose(1, 2)

    def _kernel_inputs(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Convert queries, keys and values from [1, heads, tokens, dim] to the kernel's [1, tokens, heads, dim].

        The kernel has no grouped-query attention, so each key and value head is repeated for its query heads.
        """
        repeats = q.shape[1] // k.shape[1]
        keys = k.transpose(1, 2).repeat_interleave(repeats, dim=2)
        values = v.transpose(1, 2).repeat_interleave(repeats, dim=2)
        return _tokens_first(q)[None], keys, values

    def _span_arguments(self, sequences: Sequences, device: torch.device) -> tuple[Tensor, Tensor, int, int]:
        """Return the cumulative query and key lengths, each [spans + 1], and the maximum query and key lengths."""
        query_offsets, key_offsets = sequences.offsets(device).unbind()
        return query_offsets, key_offsets, max(sequences.queries), max(sequences.keys)

    def _mask_code(self, sequences: Sequences) -> int:
        """Return the kernel's `custom_mask_type`: causal from the bottom right, or no mask."""
        return _CAUSAL_FROM_BOTTOM_RIGHT if sequences.causal else _NO_MASK

    def _padded_lse_indices(self, sequences: Sequences, q: Tensor) -> tuple[Tensor, Tensor]:
        """Return each query's span and its offset within that span, both as [queries].

        They index the kernel's log-sum-exps, which are padded to [spans, heads, longest span].
        """
        span_starts = sequences.offsets(q.device)[0].long()
        query_indices = torch.arange(q.shape[2], device=q.device)
        span_indices = torch.searchsorted(span_starts, query_indices, right=True) - 1
        return span_indices, query_indices - span_starts[span_indices]


@lru_cache(maxsize=4)  # a forward pass has up to four distinct calls, which all of its layers repeat
def _backward_batches(sequences: Sequences) -> list[Sequences]:
    """Group consecutive spans into batches that have at most `_MOST_PADDED_QUERIES` when padded to their longest span.

    A span that exceeds the limit by itself is a batch of one.
    """
    batch_starts = [0]
    longest = 0
    for index, length in enumerate(sequences.queries):
        longest = max(longest, length)
        span_count = index + 1 - batch_starts[-1]
        if span_count > 1 and span_count * longest > _MOST_PADDED_QUERIES:
            batch_starts.append(index)
            longest = length

    bounds = pairwise([*batch_starts, len(sequences.queries)])
    return [
        Sequences(sequences.queries[start:end], sequences.keys[start:end], sequences.causal) for start, end in bounds
    ]


def _tokens_first(states: Tensor) -> Tensor:
    """Convert [1, heads, tokens, dim] to a contiguous [tokens, heads, dim]."""
    return states[0].transpose(0, 1).contiguous()


def _heads_first(states: Tensor) -> Tensor:
    """View [tokens, heads, dim] as [1, heads, tokens, dim]."""
    return states.transpose(0, 1)[None]
