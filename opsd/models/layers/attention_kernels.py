"""Attention kernels that give each query's log-sum-exp, and whose backward passes take it from the caller.

Queries, keys, values and outputs are [1, heads, tokens, dim], with grouped key heads. A log-sum-exp has no dim. This
file has the kernels that loop over the stretches, and `cuda_attention.py` those that take them all at once.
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

# The plain kernel holds about this many scores at once.
_SCORES_AT_ONCE = 1 << 26


@dataclass(frozen=True, eq=False)
class Sequences:
    """Each stretch of queries attends to its own stretch of keys.

    A causal mask is aligned at the bottom right: the last query sees every key, and each earlier one sees one fewer.
    """

    queries: tuple[int, ...]
    keys: tuple[int, ...]
    causal: bool
    _offsets: dict[torch.device, Tensor] = field(default_factory=dict)

    def offsets(self, device: torch.device) -> Tensor:
        """Return [queries or keys, stretches + 1]. They are sent once, and not by every layer."""
        if device not in self._offsets:
            starts = [[*accumulate(lengths, initial=0)] for lengths in (self.queries, self.keys)]
            self._offsets[device] = torch.tensor(starts, dtype=torch.int32).to(device, non_blocking=True)
        return self._offsets[device]

    def split(self, by_query: Sequence[Tensor], by_key: Sequence[Tensor]) -> Iterator[tuple[Tensor, ...]]:
        """Yield each stretch's part of every tensor."""
        query_parts = [tensor.split(self.queries, 2) for tensor in by_query]
        key_parts = [tensor.split(self.keys, 2) for tensor in by_key]
        return zip(*query_parts, *key_parts, strict=True)


class AttentionBackend(Protocol):
    def forward(self, q: Tensor, k: Tensor, v: Tensor, sequences: Sequences, scale: float) -> Attended: ...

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
        """`out` and `lse` may cover further keys. The result is then these keys' share of the whole gradient."""


def merged(first: Attended, second: Attended) -> Attended:
    """Combine the attention of the same queries to two sets of keys into their attention to both."""
    first_output, first_lse = first
    second_output, second_lse = second
    share = (second_lse - first_lse).sigmoid_()[..., None]
    output = first_output.to(share.dtype).lerp(second_output.to(share.dtype), share)
    return output.to(first_output.dtype), torch.logaddexp(first_lse, second_lse)


def joined(parts: Sequence[Tensor]) -> Tensor:
    """Lay the parts' tokens end to end. They stay the outer axis in memory, as the layers have them."""
    if len(parts) == 1:
        return parts[0]
    return torch.cat([part.transpose(1, 2) for part in parts], dim=1).transpose(1, 2)


class CpuFlash:
    """torch's fused kernel for a CPU. Its causal mask is square, so the keys before the square get their own call."""

    def forward(self, q: Tensor, k: Tensor, v: Tensor, sequences: Sequences, scale: float) -> Attended:
        kernel = aten._scaled_dot_product_flash_attention_for_cpu
        outputs = []
        lses = []
        for queries, keys, values in sequences.split([q], [k, v]):
            blocks = self._blocks(queries, keys, values, sequences.causal)
            attended = [kernel(queries, *states, 0.0, causal, scale=scale) for *states, causal in blocks]
            output, lse = merged(*attended) if len(attended) > 1 else attended[0]
            outputs.append(output)
            lses.append(lse)
        return joined(outputs), joined(lses)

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
        kernel = aten._scaled_dot_product_flash_attention_for_cpu_backward
        for_queries = []
        for_keys = []
        for_values = []
        for gradient, queries, outputs, lses, keys, values in sequences.split([grad, q, out, lse], [k, v]):
            shares = []
            for *states, causal in self._blocks(queries, keys, values, sequences.causal):
                dq, dk, dv = kernel(gradient, queries, *states, outputs, lses, 0.0, causal, scale=scale)
                shares.append(dq)
                for_keys.append(dk)
                for_values.append(dv)
            for_queries.append(reduce(Tensor.add_, shares))
        return joined(for_queries), joined(for_keys), joined(for_values)

    def _blocks(self, queries: Tensor, keys: Tensor, values: Tensor, causal: bool) -> list[tuple[Tensor, Tensor, bool]]:
        """Return the keys and values of each call for one stretch, and whether that call is causal."""
        count = queries.shape[2]
        earlier = keys.shape[2] - count
        if not causal or count == 1:
            return [(keys, values, False)]
        if not earlier:
            return [(keys, values, True)]
        earlier_keys, square_keys = keys.split([earlier, count], dim=2)
        earlier_values, square_values = values.split([earlier, count], dim=2)
        return [(earlier_keys, earlier_values, False), (square_keys, square_values, True)]


class Blockwise:
    """Plain torch, a block of queries at a time, on any device. A GPU's kernels are tried against it."""

    def forward(self, q: Tensor, k: Tensor, v: Tensor, sequences: Sequences, scale: float) -> Attended:
        outputs = []
        lses = []
        for queries, keys, values in sequences.split([q], [k, v]):
            for _, scores in self._scores(queries, keys, sequences.causal, scale):
                output = scores.softmax(-1) @ _wide(values[0, :, None])
                outputs.append(output.flatten(0, 1)[None])
                lses.append(scores.logsumexp(-1).flatten(0, 1)[None])
        return joined(outputs).to(q.dtype), joined(lses)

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
        for_queries, for_keys, for_values = (torch.zeros_like(_wide(states)) for states in (q, k, v))
        stretches = sequences.split([for_queries, grad, q, out, lse[..., None]], [k, v, for_keys, for_values])
        for dq, *by_query, keys, values, dk, dv in stretches:
            for block, scores in self._scores(by_query[1], keys, sequences.causal, scale):
                gradient, queries, outputs, lses = (_grouped(tensor[:, :, block], keys) for tensor in by_query)
                weights = scores.sub_(lses).exp_()
                for_weights = gradient @ _wide(values[0, :, None]).mT
                for_scores = (for_weights - (gradient * outputs).sum(-1, keepdim=True)) * weights * scale
                dq[0, :, block] = (for_scores @ _wide(keys[0, :, None])).flatten(0, 1)
                dk[0] += for_scores.flatten(1, 2).mT @ queries.flatten(1, 2)
                dv[0] += weights.flatten(1, 2).mT @ gradient.flatten(1, 2)
        return for_queries.to(q.dtype), for_keys.to(k.dtype), for_values.to(v.dtype)

    def _scores(self, q: Tensor, k: Tensor, causal: bool, scale: float) -> Iterator[tuple[slice, Tensor]]:
        """Yield each block of queries with its scores, as [key heads, queries' heads for each, queries, keys]."""
        size = max(1, _SCORES_AT_ONCE // (q.shape[1] * k.shape[2]))
        earlier_keys = k.shape[2] - q.shape[2]
        for start in range(0, q.shape[2], size):
            scores = _grouped(q[:, :, start : start + size], k) @ _wide(k[0, :, None]).mT * scale
            if causal:
                scores += scores.new_full(scores.shape[-2:], -torch.inf).triu_(earlier_keys + start + 1)
            yield slice(start, start + size), scores


def _wide(states: Tensor) -> Tensor:
    return states.to(torch.promote_types(states.dtype, torch.float32))


def _grouped(states: Tensor, keys: Tensor) -> Tensor:
    return _wide(states[0].unflatten(0, (keys.shape[1], -1)))
