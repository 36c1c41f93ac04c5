"""Attention over a packed row, in which each completion sees its prompt and itself.

The prefix is shared here, and not through a KV cache, because activation checkpointing discards a cache.
"""

from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from opsd.types import Segment

ATTENTION_NAME = "opsd_packed"

# Completions attend in bundles of about this many tokens: few kernel calls for short completions, and for long ones
# no work spent on masked pairs.
BUNDLE_TOKENS = 1024


class Attention(Protocol):
    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        """Inputs are [batch, heads, tokens, dim]. The result is [batch, tokens, heads, dim]."""


def _dispatch(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    scaling: float,
    opsd_attention: Attention,
    **_: Any,
) -> tuple[Tensor, None]:
    layer: Any = module.layer_idx
    return opsd_attention(layer, query, key, value, scaling), None


# transformers builds no mask for an implementation that registers no mask function.
AttentionInterface.register(ATTENTION_NAME, _dispatch)


class PackedAttention:
    """Built once for a row and used by every layer. All sizes are Python integers, so nothing waits on the device."""

    def __init__(self, segments: Sequence[Segment], device: torch.device, dtype: torch.dtype) -> None:
        self._lengths: list[int] = []
        self._masks: list[Tensor | None] = []  # None marks a prompt
        for segment in segments:
            self._lengths.append(segment.prompt)
            self._masks.append(None)
            for bundle in _bundles(segment.completions):
                self._lengths.append(sum(bundle))
                self._masks.append(_bundle_mask(segment.prompt, bundle, device, dtype))

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        # One split has one backward, where each slice would fill a gradient as long as the row.
        pieces = zip(*(states.split(self._lengths, dim=2) for states in (query, key, value)), self._masks, strict=True)
        outputs = []
        for queries, keys, values, mask in pieces:
            if mask is None:
                prompt_keys, prompt_values = keys, values
            else:
                keys, values = torch.cat([prompt_keys, keys], dim=2), torch.cat([prompt_values, values], dim=2)
            outputs.append(_fused_attention(queries, keys, values, mask, scale).transpose(1, 2))
        return torch.cat(outputs, dim=1)


def additive_mask(visible: Tensor, dtype: torch.dtype) -> Tensor:
    """Rows start at multiples of 16 elements; CUDA's masked kernel would otherwise copy the mask in every layer."""
    keys = visible.shape[-1]
    storage = torch.zeros(*visible.shape[:-1], keys + -keys % 16, dtype=dtype, device=visible.device)
    return storage[..., :keys].masked_fill_(~visible, -torch.inf)


def _bundles(completions: Sequence[int]) -> Iterator[list[int]]:
    bundle: list[int] = []
    for length in filter(None, completions):
        if bundle and sum(bundle) + length > BUNDLE_TOKENS:
            yield bundle
            bundle = []
        bundle.append(length)
    if bundle:
        yield bundle


def _bundle_mask(prompt: int, bundle: Sequence[int], device: torch.device, dtype: torch.dtype) -> Tensor:
    """[the bundle's tokens, the prompt's and the bundle's tokens]"""
    own = torch.block_diag(*(torch.ones(length, length, dtype=torch.bool, device=device).tril() for length in bundle))
    return additive_mask(torch.cat([own.new_ones(len(own), prompt), own], dim=1), dtype)


def _fused_attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float) -> Tensor:
    """Causal without a mask."""
    # On CUDA only the flash kernel takes grouped heads, and it takes neither a mask nor float32. Grouped heads would
    # send those cases to the unfused kernel, whose memory is quadratic.
    grouped = not query.is_cuda or (mask is None and query.dtype != torch.float32)
    if not grouped:
        repeats = query.shape[1] // key.shape[1]
        key, value = key.repeat_interleave(repeats, dim=1), value.repeat_interleave(repeats, dim=1)
    return scaled_dot_product_attention(
        query, key, value, attn_mask=mask, is_causal=mask is None, scale=scale, enable_gqa=grouped
    )
