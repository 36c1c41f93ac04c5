"""Variable-length attention kernels that return each query's log-sum-exp, and accept it in their backward pass.

Queries and outputs are [1, heads, tokens, dim], keys and values [1, key heads, tokens, dim], and a log-sum-exp (`lse`)
is [1, heads, tokens]. The tokens consist of spans, and each span of queries attends to its own span of keys. This file
has the kernels that loop over the spans, and `cuda_attention.py` those that process all spans in one call.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import reduce
from itertools import accumulate
from typing import Protocol

import torch
from torch import Tensor

aten = torch.ops.aten
Attended = tuple[Tensor, Tensor]  # the output and the log-sum-exp
Gradients = tuple[Tensor, Tensor, Tensor]  # of the queries, the keys and the values

_NO_DROPOUT = 0.0
# `Blockwise` materializes about this many attention scores at once.
_SCORES_AT_ONCE = 1 << 26


@dataclass(frozen=True, eq=False)
class Sequences:
    """The lengths of the spans in a variable-length attention call. Each span of queries has its own span of keys.

    Attributes:
        queries: The number of queries in each span.
        keys: The number of keys in each span.
        causal: Whether a causal mask applies. It is aligned at the bottom right: the last query attends to every key,
            and each earlier query to one fewer.
    """

    queries: tuple[int, ...]
    keys: tuple[int, ...]
    causal: bool
    _offsets: dict[torch.device, Tensor] = field(default_factory=dict)

    def offsets(self, device: torch.device) -> Tensor:
        """Return the cumulative lengths of the query spans and the key spans, as int32 of [2, spans + 1].

        They are cached, so that they are copied to `device` once, and not by every layer.
        """
        if device not in self._offsets:
            query_offsets = list(accumulate(self.queries, initial=0))
            key_offsets = list(accumulate(self.keys, initial=0))
            offsets = torch.tensor([query_offsets, key_offsets], dtype=torch.int32)
            self._offsets[device] = offsets.to(device, non_blocking=True)
        return self._offsets[device]

    def split(self, by_query: Sequence[Tensor], by_key: Sequence[Tensor]) -> Iterator[tuple[Tensor, ...]]:
        """Split tensors of [1, heads, tokens, ...] into spans, and yield one tuple of views for each span.

        The tensors in `by_query` are split by the query lengths, and come first in each tuple. Those in `by_key` are
        split by the key lengths.
        """
        query_parts = [tensor.split(self.queries, 2) for tensor in by_query]
        key_parts = [tensor.split(self.keys, 2) for tensor in by_key]
        return zip(*query_parts, *key_parts, strict=True)


class AttentionBackend(Protocol):
    """A variable-length attention kernel, with a forward and a backward pass that run outside autograd."""

    def forward(self, q: Tensor, k: Tensor, v: Tensor, sequences: Sequences, scale: float) -> Attended:
        """Compute the attention of each span of queries to its span of keys.

        Args:
            q: The queries, [1, heads, queries, dim].
            k: The keys, [1, key heads, keys, dim].
            v: The values, of the same shape as the keys.
            sequences: The lengths of the spans, and whether the mask is causal.
            scale: The factor on the scores, before the softmax.

        Returns:
            The output, [1, heads, queries, dim], and the log-sum-exp of each query's scores, [1, heads, queries].
        """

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
        """Return the gradients of `q`, `k` and `v`, in their shapes, given the gradient `grad` of the output `out`.

        `out` and `lse` may come from attention over more keys than `k`. The result is then the part of the full
        gradient that flows through these keys.
        """


def merge_attention(first: Attended, second: Attended) -> Attended:
    """Combine the attention of the same queries to two disjoint sets of keys into their attention to the union.

    Each argument and the result is an output of [1, heads, queries, dim] with its log-sum-exp of [1, heads, queries].
    """
    first_output, first_lse = first
    second_output, second_lse = second
    # The share of the softmax's mass that falls on the second set of keys.
    second_share = (second_lse - first_lse).sigmoid_()[..., None]  # [1, heads, queries, 1]
    output = first_output.to(second_share.dtype).lerp(second_output.to(second_share.dtype), second_share)
    return output.to(first_output.dtype), torch.logaddexp(first_lse, second_lse)


def concat_tokens(parts: Sequence[Tensor]) -> Tensor:
    """Concatenate tensors of [1, heads, tokens, ...] along the tokens. A single tensor is returned without a copy.

    The tokens stay the outer axis in memory, as they are in the decoder's layers.
    """
    if len(parts) == 1:
        return parts[0]
    return torch.cat([part.transpose(1, 2) for part in parts], dim=1).transpose(1, 2)


class CpuFlash:
    """The `AttentionBackend` for CPUs, which calls torch's fused kernel on one span at a time."""

    def forward(self, q: Tensor, k: Tensor, v: Tensor, sequences: Sequences, scale: float) -> Attended:
        """Return the attention output, [1, heads, queries, dim], and its log-sum-exp, [1, heads, queries]."""
        kernel = aten._scaled_dot_product_flash_attention_for_cpu
        outputs = []
        lses = []
        for queries, keys, values in sequences.split([q], [k, v]):
            results = []
            for block_keys, block_values, is_causal in self._key_blocks(queries, keys, values, sequences.causal):
                results.append(kernel(queries, block_keys, block_values, _NO_DROPOUT, is_causal, scale=scale))
            output, lse = merge_attention(*results) if len(results) > 1 else results[0]
            outputs.append(output)
            lses.append(lse)
        return concat_tokens(outputs), concat_tokens(lses)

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
        kernel = aten._scaled_dot_product_flash_attention_for_cpu_backward
        query_grads = []
        key_grads = []
        value_grads = []
        for span_grad, queries, outputs, lses, keys, values in sequences.split([grad, q, out, lse], [k, v]):
            query_grads_by_block = []
            for block_keys, block_values, is_causal in self._key_blocks(queries, keys, values, sequences.causal):
                dq, dk, dv = kernel(
                    span_grad, queries, block_keys, block_values, outputs, lses, _NO_DROPOUT, is_causal, scale=scale
                )
                query_grads_by_block.append(dq)
                key_grads.append(dk)
                value_grads.append(dv)
            query_grads.append(reduce(Tensor.add_, query_grads_by_block))
        return concat_tokens(query_grads), concat_tokens(key_grads), concat_tokens(value_grads)

    def _key_blocks(
        self, queries: Tensor, keys: Tensor, values: Tensor, causal: bool
    ) -> list[tuple[Tensor, Tensor, bool]]:
        """Split one span's keys and values, [1, key heads, keys, dim], into one or two blocks for the CPU kernel.

        The kernel's causal mask is right only if there are as many keys as queries. So any earlier keys, which all
        queries attend to, form a block of their own without a mask.

        Returns:
            The keys and values of each block, and whether it needs the causal mask.
        """
        query_count = queries.shape[2]
        earlier_count = keys.shape[2] - query_count
        if not causal or query_count == 1:
            return [(keys, values, False)]
        if earlier_count == 0:
            return [(keys, values, True)]
        earlier_keys, square_keys = keys.split([earlier_count, query_count], dim=2)
        earlier_values, square_values = values.split([earlier_count, query_count], dim=2)
        return [(earlier_keys, earlier_values, False), (square_keys, square_values, True)]


class Blockwise:
    """The `AttentionBackend` in plain torch, which works on any device, on one block of queries at a time.

    GPU kernels are tested against it. In its shapes, a "group" is the query heads that share one key head.
    """

    def forward(self, q: Tensor, k: Tensor, v: Tensor, sequences: Sequences, scale: float) -> Attended:
        """Return the attention output, [1, heads, queries, dim], and its log-sum-exp, [1, heads, queries]."""
        outputs = []
        lses = []
        for queries, keys, values in sequences.split([q], [k, v]):
            for _, scores in self._scores(queries, keys, sequences.causal, scale):
                output = scores.softmax(-1) @ _upcast(values[0, :, None])  # [key heads, group, block, dim]
                outputs.append(output.flatten(0, 1)[None])
                lses.append(scores.logsumexp(-1).flatten(0, 1)[None])
        return concat_tokens(outputs).to(q.dtype), concat_tokens(lses)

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
        """Return the gradients of `q`, `k` and `v`, each [1, heads, tokens, dim], recomputing the scores by blocks."""
        grad_q = torch.zeros_like(_upcast(q))
        grad_k = torch.zeros_like(_upcast(k))
        grad_v = torch.zeros_like(_upcast(v))
        # `dq`, `dk` and `dv` are one span's views of these three, so writing to them fills the result.
        spans = sequences.split([grad_q, grad, q, out, lse[..., None]], [k, v, grad_k, grad_v])
        for dq, span_grad, span_queries, span_out, span_lse, keys, values, dk, dv in spans:
            for block, scores in self._scores(span_queries, keys, sequences.causal, scale):
                grad_output = _group_heads(span_grad[:, :, block], keys)  # [key heads, group, block, dim]
                queries = _group_heads(span_queries[:, :, block], keys)
                outputs = _group_heads(span_out[:, :, block], keys)
                lses = _group_heads(span_lse[:, :, block], keys)  # [key heads, group, block, 1]

                probs = scores.sub_(lses).exp_()  # [key heads, group, block, keys]
                grad_probs = grad_output @ _upcast(values[0, :, None]).mT
                mean_grad_probs = (grad_output * outputs).sum(-1, keepdim=True)  # weighted by the probabilities
                grad_scores = (grad_probs - mean_grad_probs) * probs * scale

                dq[0, :, block] = (grad_scores @ _upcast(keys[0, :, None])).flatten(0, 1)
                dk[0] += grad_scores.flatten(1, 2).mT @ queries.flatten(1, 2)
                dv[0] += probs.flatten(1, 2).mT @ grad_output.flatten(1, 2)
        return grad_q.to(q.dtype), grad_k.to(k.dtype), grad_v.to(v.dtype)

    def _scores(self, q: Tensor, k: Tensor, causal: bool, scale: float) -> Iterator[tuple[slice, Tensor]]:
        """Compute one span's scaled and masked attention scores, in blocks of queries that bound the memory.

        `q` is [1, heads, queries, dim], and `k` is [1, key heads, keys, dim].

        Yields:
            The block's slice of the queries, and its scores as [key heads, query heads per key head, block, keys].
        """
        _, heads, query_count, _ = q.shape
        key_count = k.shape[2]
        block_size = max(1, _SCORES_AT_ONCE // (heads * key_count))
        for start in range(0, query_count, block_size):
            block = slice(start, start + block_size)
            scores = _group_heads(q[:, :, block], k) @ _upcast(k[0, :, None]).mT * scale
            if causal:
                first_hidden_key = key_count - query_count + start + 1  # for the block's first query
                scores += scores.new_full(scores.shape[-2:], -torch.inf).triu_(first_hidden_key)
            yield block, scores


def _upcast(states: Tensor) -> Tensor:
    """Cast a tensor to float32, unless it is already float32 or float64."""
    return states.to(torch.promote_types(states.dtype, torch.float32))


def _group_heads(states: Tensor, keys: Tensor) -> Tensor:
    """Reshape [1, heads, tokens, dim] to [key heads, query heads per key head, tokens, dim], in at least float32."""
    key_heads = keys.shape[1]
    return _upcast(states[0].unflatten(0, (key_heads, -1)))
