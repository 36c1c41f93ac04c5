"""Attention kernels that give each query's log-sum-exp, and whose backward passes take it from the caller.

Queries, keys, values and outputs are [1, heads, tokens, dim], with grouped key heads. A log-sum-exp has no dim.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Protocol

import torch
from torch import Tensor

aten = torch.ops.aten
Gradients = tuple[Tensor, Tensor, Tensor]  # of the queries, the keys and the values

# The plain kernel holds about this many scores at once.
_SCORES_AT_ONCE = 1 << 26


@dataclass(frozen=True, eq=False)
class Sequences:
    """Each stretch of queries attends to its own stretch of keys. Where that is causal, the two are equally long."""

    queries: tuple[int, ...]
    keys: tuple[int, ...]
    causal: bool
    _offsets: dict[torch.device, Tensor] = field(default_factory=dict)

    def offsets(self, device: torch.device) -> Tensor:
        """[queries or keys, stretches + 1]. They are sent once, and not by every layer."""
        if device not in self._offsets:
            starts = [[*accumulate(lengths, initial=0)] for lengths in (self.queries, self.keys)]
            self._offsets[device] = torch.tensor(starts, dtype=torch.int32).to(device, non_blocking=True)
        return self._offsets[device]

    def split(self, by_query: Sequence[Tensor], by_key: Sequence[Tensor]) -> Iterator[tuple[Tensor, ...]]:
        parts = [each.split(self.queries, 2) for each in by_query] + [each.split(self.keys, 2) for each in by_key]
        return zip(*parts, strict=True)


class AttentionBackend(Protocol):
    def forward(self, q: Tensor, k: Tensor, v: Tensor, sequences: Sequences, scale: float) -> tuple[Tensor, Tensor]:
        """The output and the log-sum-exp."""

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


def backend_for(query: Tensor) -> AttentionBackend:
    if query.is_cpu or query.is_meta:  # a plan's trace, which needs a fused kernel's memory
        return CpuFlash()
    fits_flash = query.dtype == torch.bfloat16 and query.shape[-1] % 8 == 0 and query.shape[-1] <= 256
    is_ampere = query.is_cuda and fits_flash and torch.cuda.get_device_capability(query.device)[0] >= 8
    return CudaFlash() if is_ampere else Blockwise()


class CpuFlash:
    def forward(self, q: Tensor, k: Tensor, v: Tensor, sequences: Sequences, scale: float) -> tuple[Tensor, Tensor]:
        kernel = aten._scaled_dot_product_flash_attention_for_cpu
        out, lse = _joined([kernel(*each, 0.0, sequences.causal, scale=scale) for each in sequences.split([q], [k, v])])
        return out, lse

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
        dq, dk, dv = _joined(
            [
                kernel(grad, q, k, v, out, lse, 0.0, sequences.causal, scale=scale)
                for grad, q, out, lse, k, v in sequences.split([grad, q, out, lse], [k, v])
            ]
        )
        return dq, dk, dv


class CudaFlash:
    """FlashAttention's variable-length kernel, as torch ships it: one call for all the stretches."""

    def forward(self, q: Tensor, k: Tensor, v: Tensor, sequences: Sequences, scale: float) -> tuple[Tensor, Tensor]:
        layout = self._layout(sequences, q.device)
        out, lse, *_ = aten._flash_attention_forward(*map(_tokens_first, (q, k, v)), *layout, False, scale=scale)
        return out.transpose(0, 1)[None], lse[None]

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
        states = [_tokens_first(each) for each in (grad, q, k, v, out)]
        unread = q.new_empty(2, dtype=torch.uint64), q.new_empty(0)  # dropout's random state
        layout = self._layout(sequences, q.device)
        found = aten._flash_attention_backward(*states, lse[0].contiguous(), *layout, *unread, scale=scale)
        dq, dk, dv = (each.transpose(0, 1)[None] for each in found)
        return dq, dk, dv

    def _layout(self, sequences: Sequences, device: torch.device) -> tuple[Tensor | int | float | bool, ...]:
        # Told that no stretch has two queries, the kernel would take its decoding path, which regroups the heads.
        longest = max(2, *sequences.queries), max(sequences.keys)
        return *sequences.offsets(device).unbind(), *longest, 0.0, sequences.causal


class Blockwise:
    """Plain torch, a block of queries at a time, for what FlashAttention does not take: float32, above all."""

    def forward(self, q: Tensor, k: Tensor, v: Tensor, sequences: Sequences, scale: float) -> tuple[Tensor, Tensor]:
        blocks = []
        for queries, keys, values in sequences.split([q], [k, v]):
            for _, scores in self._scores(queries, keys, sequences.causal, scale):
                out = scores.softmax(-1) @ _wide(values[0, :, None])
                blocks.append((out.flatten(0, 1)[None], scores.logsumexp(-1).flatten(0, 1)[None]))
        out, lse = _joined(blocks)
        return out.to(q.dtype), lse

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
        totals = [torch.zeros_like(_wide(each)) for each in (q, k, v)]
        by_query, by_key = [grad, q, out, lse[..., None]], [k, v, *totals[1:]]
        for dq, *own, keys, values, dk, dv in sequences.split([totals[0], *by_query], by_key):
            for block, scores in self._scores(own[1], keys, sequences.causal, scale):
                grads, queries, outs, sums = (_grouped(each[:, :, block], keys) for each in own)
                weights = scores.sub_(sums).exp_()
                slopes = (grads @ _wide(values[0, :, None]).mT - (grads * outs).sum(-1, keepdim=True)) * weights * scale
                dq[0, :, block] = (slopes @ _wide(keys[0, :, None])).flatten(0, 1)
                dk[0] += slopes.flatten(1, 2).mT @ queries.flatten(1, 2)
                dv[0] += weights.flatten(1, 2).mT @ grads.flatten(1, 2)
        return totals[0].to(q.dtype), totals[1].to(k.dtype), totals[2].to(v.dtype)

    def _scores(self, q: Tensor, k: Tensor, causal: bool, scale: float) -> Iterator[tuple[slice, Tensor]]:
        """Each block of queries with its scores: [key heads, queries' heads for each, queries, keys]"""
        size = max(1, _SCORES_AT_ONCE // (q.shape[1] * k.shape[2]))
        for start in range(0, q.shape[2], size):
            scores = _grouped(q[:, :, start : start + size], k) @ _wide(k[0, :, None]).mT * scale
            if causal:
                scores += scores.new_full(scores.shape[-2:], -torch.inf).triu_(start + 1)
            yield slice(start, start + size), scores


def _joined(stretches: Sequence[Sequence[Tensor]]) -> list[Tensor]:
    """Tokens stay the outer axis in memory, as the layers around attention have them."""
    if len(stretches) == 1:
        return list(stretches[0])
    parts = zip(*stretches, strict=True)
    return [torch.cat([each.transpose(1, 2) for each in part], dim=1).transpose(1, 2) for part in parts]


def _tokens_first(states: Tensor) -> Tensor:
    return states[0].transpose(0, 1).contiguous()


def _wide(states: Tensor) -> Tensor:
    return states.to(torch.promote_types(states.dtype, torch.float32))


def _grouped(states: Tensor, keys: Tensor) -> Tensor:
    return _wide(states[0].unflatten(0, (keys.shape[1], -1)))
