"""Attention over a packed sequence, in which each completion sees its prompt and itself.

The prefix is shared here, and not through a KV cache, because activation checkpointing discards a cache.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn
from transformers import AttentionInterface

from opsd.models.layers.attention_plan import plan_attention
from opsd.models.layers.gathered_attention import GatheredAttention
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
    """Built once for a sequence and used by every layer. Sizes are known on the host, so nothing waits on the GPU."""

    def __init__(
        self, segments: Sequence[Segment], last_layer: int, cache: PrefixCache | None = None, record: bool = False
    ) -> None:
        self._segments = segments
        self._last_layer = last_layer
        self._cache = cache if cache and cache.prompts else None
        self._record: KVStates | None = {} if record else None
        self._attentions: dict[bool, GatheredAttention] = {}  # by whether it is for the last layer

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        if self._record is not None:
            self._record[layer] = key, value
        keys = [key]
        values = [value]
        if self._cache:
            cached_keys, cached_values = self._cache.states[layer]
            keys = [cached_keys, key]
            values = [cached_values, value]
        attention = self._attention(layer == self._last_layer, keys)
        return attention(query, keys, values, scale).transpose(1, 2)

    def take_record(self) -> KVStates:
        """Hand over each layer's keys and values.

        Under activation checkpointing their graph holds this object. Holding them in turn would make a cycle through
        autograd, which only a backward pass frees, and the garbage collector cannot.
        """
        record = self._record
        self._record = None
        return record or {}

    def _attention(self, is_last_layer: bool, keys: Sequence[Tensor]) -> GatheredAttention:
        if is_last_layer not in self._attentions:
            tokens = keys[-1].shape[2]
            rows = sum(part.shape[2] for part in keys)
            cached_rows = self._cache.rows if self._cache else ()
            plan = plan_attention(self._segments, cached_rows, rows - tokens, is_last_layer)
            self._attentions[is_last_layer] = GatheredAttention(plan, tokens, rows, keys[-1].device)
        return self._attentions[is_last_layer]
