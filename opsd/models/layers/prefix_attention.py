"""Attention of several sequences that follow one prefix, without a mask and without a copy of the prefix.

All queries attend to the prefix in one call, and each sequence to itself in another. A softmax over both sets of keys
is the mean of the two outputs, weighted by their log-sum-exps (Hydragen, Juravsky et al., 2024).
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from opsd.models.layers.attention_kernels import Sequences, backend_for
from opsd.types import KeysAndValues


class PrefixAttention:
    """For sequences of these lengths, laid end to end. Every layer uses the same one."""

    def __init__(self, prefix: int, lengths: Sequence[int]) -> None:
        own = tuple(filter(None, lengths))
        self._parts = Sequences(own, own, causal=True), Sequences((sum(own),), (prefix,), causal=False)

    def __call__(self, query: Tensor, own: KeysAndValues, prefix: KeysAndValues, scale: float) -> Tensor:
        return _Merged.apply(self._parts, scale, query, *own, *prefix)


class _Merged(torch.autograd.Function):
    """Autograd cannot be left to merge: the kernels' backward passes ignore a gradient in the log-sum-exp."""

    @staticmethod
    def forward(ctx: Any, parts: tuple[Sequences, Sequences], scale: float, query: Tensor, *states: Tensor) -> Tensor:
        backend = backend_for(query)
        own, own_lse = backend.forward(query, states[0], states[1], parts[0], scale)
        prefix, prefix_lse = backend.forward(query, states[2], states[3], parts[1], scale)
        share = (prefix_lse - own_lse).sigmoid_()[..., None]
        out = own.to(share.dtype).lerp_(prefix.to(share.dtype), share).to(query.dtype)
        ctx.save_for_backward(query, out, torch.logaddexp(own_lse, prefix_lse), *states)
        ctx.parts, ctx.scale = parts, scale
        return out

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        query, out, lse, *states = ctx.saved_tensors
        backend = backend_for(query)
        own = backend.backward(gradients[0], query, states[0], states[1], out, lse, ctx.parts[0], ctx.scale)
        prefix = backend.backward(gradients[0], query, states[2], states[3], out, lse, ctx.parts[1], ctx.scale)
        return None, None, own[0] + prefix[0], *own[1:], *prefix[1:]
