"""Attention over a packed sequence, in which each completion attends to its own prompt and to itself.

A prompt is shared among its completions here, and not through a KV cache, because activation checkpointing discards
such a cache.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn
from transformers import AttentionInterface

from opsd.models.layers.attention_plan import plan_attention
from opsd.models.layers.gathered_attention import GatheredAttention
from opsd.types import Attention, KVStates, PrefixCache, Segment

ATTENTION_NAME = "opsd_packed"


def _call_opsd_attention(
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
    """Implement transformers' `AttentionInterface` by calling the `opsd_attention` that was passed to the decoder.

    The inputs are [1, heads, tokens, dim]. It returns the output, [1, tokens, heads, dim], and no attention weights.
    """
    layer: Any = module.layer_idx
    return opsd_attention(layer, query, key, value, scaling), None


# transformers builds no mask for an implementation that registers no mask function.
AttentionInterface.register(ATTENTION_NAME, _call_opsd_attention)


class PackedAttention:
    """The `Attention` of one packed sequence, built once and called by every layer.

    All lengths are known on the host, so it never synchronizes with the GPU.
    """

    def __init__(
        self, segments: Sequence[Segment], last_layer: int, cache: PrefixCache | None = None, record: bool = False
    ) -> None:
        """Prepare attention for a packed sequence.

        Args:
            segments: The lengths of each prompt and its completions.
            last_layer: The index of the decoder's last layer, in which most prompt tokens need no output.
            cache: The keys and values of earlier prompts, which the segments may use as prefixes.
            record: Whether to keep each layer's keys and values for `take_record`.
        """
        self._segments = segments
        self._last_layer = last_layer
        self._cache = cache if cache and cache.prompts else None
        self._record: KVStates | None = {} if record else None
        self._planned: dict[bool, GatheredAttention] = {}  # keyed by whether it is for the last layer

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        """Compute one layer's attention, from inputs of [1, heads, tokens, dim] to [1, tokens, heads, dim]."""
        if self._record is not None:
            self._record[layer] = (key, value)

        key_parts = [key]
        value_parts = [value]
        if self._cache:
            cached_keys, cached_values = self._cache.states[layer]
            key_parts = [cached_keys, key]
            value_parts = [cached_values, value]
        attention = self._planned_attention(layer == self._last_layer, key_parts)
        return attention(query, key_parts, value_parts, scale).transpose(1, 2)

    def take_record(self) -> KVStates:
        """Return the recorded keys and values by layer, and drop this object's reference to them.

        Under activation checkpointing, their autograd graph refers to this object. Keeping them here would form a cycle
        that only a backward pass frees, and that the garbage collector cannot see.
        """
        record = self._record
        self._record = None
        return record or {}

    def _planned_attention(self, is_last_layer: bool, key_parts: Sequence[Tensor]) -> GatheredAttention:
        """Return the attention for the last layer or for all others, planning it on first use.

        `key_parts` are the cached keys, if any, and then the sequence's, each [1, key heads, tokens, dim].
        """
        if is_last_layer not in self._planned:
            new_tokens = key_parts[-1].shape[2]
            total_keys = sum(part.shape[2] for part in key_parts)
            cached_rows = self._cache.rows if self._cache else ()
            plan = plan_attention(self._segments, cached_rows, total_keys - new_tokens, is_last_layer)
            self._planned[is_last_layer] = GatheredAttention(plan, new_tokens, total_keys, key_parts[-1].device)
        return self._planned[is_last_layer]
