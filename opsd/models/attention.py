"""Attention over a packed sequence, in which each completion sees its prompt and itself.

The prefix is shared here, and not through a KV cache, because activation checkpointing discards a cache.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import pad, scaled_dot_product_attention
from transformers import AttentionInterface

from opsd.types import Attention, KeysAndValues, KVStates, PrefixCache, Segment

ATTENTION_NAME = "opsd_packed"

# Completions attend in bundles of about this many tokens: few kernel calls for short completions, and for long ones
# no work spent on masked pairs.
BUNDLE_TOKENS = 1024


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
    """Built once for a sequence and used by every layer. Sizes are Python integers, so nothing waits on the GPU."""

    def __init__(
        self,
        segments: Sequence[Segment],
        last_layer: int,
        device: torch.device,
        dtype: torch.dtype,
        cache: PrefixCache | None = None,
        record: bool = False,
    ) -> None:
        self._last_layer, self._cache = last_layer, cache
        self._record: KVStates | None = {} if record else None
        self._pieces: list[_Piece] = []
        for segment in segments:
            mask = _mask(segment.prefix_length, [segment.prompt], device, dtype) if segment.prefix_length else None
            self._pieces.append(_Piece(segment.prompt, mask, segment))
            for bundle in bundles(segment.completions):
                mask = _mask(segment.prefix_length + segment.prompt, bundle, device, dtype)
                self._pieces.append(_Piece(sum(bundle), mask))

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        # Under sequence parallelism, a cache also has the states of its padding, which are cut off here.
        prompts = self._cache.states[layer][: len(self._cache.prompts)] if self._cache else []
        # Split, and not sliced: the backward of each slice would allocate a gradient as long as the sequence.
        lengths = [piece.length for piece in self._pieces]
        split = (states.split(lengths, dim=2) for states in (query, key, value))
        outputs = []
        for (length, mask, prompt), queries, keys, values in zip(self._pieces, *split, strict=True):
            if prompt is None:
                keys, values = _after(prompts[-1], None, keys, values)
            else:
                if prompt.prefix_length:
                    keys, values = _after(prompts[prompt.prefix_owner], prompt.prefix_length, keys, values)
                prompts.append((keys, values))
            if prompt is not None and layer == self._last_layer:
                # Of the last layer's output, only a prompt's last position is read.
                last = _fused_attention(queries[:, :, -1:], keys, values, None, scale, causal=False)
                outputs.append(pad(last.transpose(1, 2), (0, 0, 0, 0, length - 1, 0)))
            else:
                outputs.append(_fused_attention(queries, keys, values, mask, scale, mask is None).transpose(1, 2))
        if self._record is not None:
            self._record[layer] = prompts
        return torch.cat(outputs, dim=1) if len(outputs) > 1 else outputs[0]

    def take_record(self) -> KVStates:
        """The keys and values of each of the sequence's prompts.

        Under activation checkpointing their graph holds this object. Holding them in turn would make a cycle through
        autograd, which only a backward pass frees, and the garbage collector cannot.
        """
        record, self._record = self._record, None
        return record or {}


class _Piece(NamedTuple):
    length: int
    mask: Tensor | None  # None is plainly causal
    prompt: Segment | None = None  # None for completions, which follow the last prompt


def _after(prefix: KeysAndValues, length: int | None, keys: Tensor, values: Tensor) -> KeysAndValues:
    return torch.cat([prefix[0][:, :, :length], keys], dim=2), torch.cat([prefix[1][:, :, :length], values], dim=2)


def additive_mask(visible: Tensor, dtype: torch.dtype) -> Tensor:
    """Rows start at multiples of 16 elements; CUDA's masked kernel would otherwise copy the mask in every layer."""
    keys = visible.shape[-1]
    storage = torch.zeros(*visible.shape[:-1], keys + -keys % 16, dtype=dtype, device=visible.device)
    return storage[..., :keys].masked_fill_(~visible, -torch.inf)


def bundles(completions: Sequence[int]) -> Iterator[list[int]]:
    bundle: list[int] = []
    for length in filter(None, completions):
        if bundle and sum(bundle) + length > BUNDLE_TOKENS:
            yield bundle
            bundle = []
        bundle.append(length)
    if bundle:
        yield bundle


def _mask(prefix: int, bundle: Sequence[int], device: torch.device, dtype: torch.dtype) -> Tensor:
    """[the bundle's tokens, the prefix's and the bundle's tokens]"""
    own = torch.block_diag(*(torch.ones(length, length, dtype=torch.bool, device=device).tril() for length in bundle))
    return additive_mask(torch.cat([own.new_ones(len(own), prefix), own], dim=1), dtype)


def _fused_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float, causal: bool
) -> Tensor:
    # On CUDA only the flash kernel takes grouped heads, and it takes neither a mask nor float32. Grouped heads would
    # send those cases to the unfused kernel, whose memory is quadratic.
    grouped = not query.is_cuda or (mask is None and query.dtype != torch.float32)
    if not grouped:
        repeats = query.shape[1] // key.shape[1]
        key, value = key.repeat_interleave(repeats, dim=1), value.repeat_interleave(repeats, dim=1)
    return scaled_dot_product_attention(
        query, key, value, attn_mask=mask, is_causal=causal, scale=scale, enable_gqa=grouped
    )
