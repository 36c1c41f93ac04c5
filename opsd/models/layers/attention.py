"""Attention over a packed sequence, in which each completion sees its prompt and itself.

The prefix is shared here, and not through a KV cache, because activation checkpointing discards a cache.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import pad, scaled_dot_product_attention
from transformers import AttentionInterface

from opsd.models.layers.prefix_attention import PrefixAttention
from opsd.types import Attention, KVStates, PrefixCache, Segment

ATTENTION_NAME = "opsd_packed"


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
        self, segments: Sequence[Segment], last_layer: int, cache: PrefixCache | None = None, record: bool = False
    ) -> None:
        self._last_layer, self._cache = last_layer, cache
        self._record: KVStates | None = {} if record else None
        self._pieces: list[_Piece] = []
        for segment in segments:
            shared = PrefixAttention(segment.prefix_length, [segment.prompt]) if segment.prefix_length else None
            self._pieces.append(_Piece(segment.prompt, shared, segment))
            if tokens := sum(segment.completions):
                after_prompt = PrefixAttention(segment.prefix_length + segment.prompt, segment.completions)
                self._pieces.append(_Piece(tokens, after_prompt))

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        # Under sequence parallelism, a cache also has the states of its padding, which are cut off here.
        prompts = self._cache.states[layer][: len(self._cache.prompts)] if self._cache else []
        # Split, and not sliced: the backward of each slice would allocate a gradient as long as the sequence.
        lengths = [piece.length for piece in self._pieces]
        split = (states.split(lengths, dim=2) for states in (query, key, value))
        outputs = []
        for (length, after_prefix, prompt), queries, keys, values in zip(self._pieces, *split, strict=True):
            if prompt is None:
                prefix = prompts[-1]
            elif prompt.prefix_length:
                whole = prompts[prompt.prefix_owner]
                prefix = whole[0][:, :, : prompt.prefix_length], whole[1][:, :, : prompt.prefix_length]
                prompts.append((torch.cat([prefix[0], keys], dim=2), torch.cat([prefix[1], values], dim=2)))
            else:
                prompts.append((keys, values))
            if prompt is not None and layer == self._last_layer:
                # Of the last layer's output, only a prompt's last position is read.
                last = _fused_attention(queries[:, :, -1:], *prompts[-1], scale, causal=False)
                outputs.append(pad(last.transpose(1, 2), (0, 0, 0, 0, length - 1, 0)))
            elif after_prefix is None:
                outputs.append(_fused_attention(queries, keys, values, scale, causal=True).transpose(1, 2))
            else:
                outputs.append(after_prefix(queries, (keys, values), prefix, scale).transpose(1, 2))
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
    after_prefix: PrefixAttention | None  # None is plainly causal
    prompt: Segment | None = None  # None for completions, which follow the last prompt


def _fused_attention(query: Tensor, key: Tensor, value: Tensor, scale: float, causal: bool) -> Tensor:
    # On CUDA only the flash kernel takes grouped heads, and it does not take float32. Grouped heads would send that
    # to the unfused kernel, whose memory is quadratic.
    grouped = not query.is_cuda or query.dtype != torch.float32
    if not grouped:
        repeats = query.shape[1] // key.shape[1]
        key, value = key.repeat_interleave(repeats, dim=1), value.repeat_interleave(repeats, dim=1)
    return scaled_dot_product_attention(query, key, value, is_causal=causal, scale=scale, enable_gqa=grouped)
