"""Qwen3.5, with or without Qwen3-VL's vision tower. Three layers in four are gated delta nets, which are recurrent."""

from functools import cache
from typing import Any, ClassVar

import torch
from torch import Tensor

from opsd.distributed import declare_external_weights
from opsd.models.families.packed import PackedFamily
from opsd.models.families.qwen3_vl import Qwen3VL
from opsd.models.families.text import Text
from opsd.models.layers.delta_net import scan_of
from opsd.models.layers.delta_rule import Heads, why_no_kernels
from opsd.types import Recurrence

_FLOAT32_BYTES = 4
_BFLOAT16_BYTES = 2


class Hybrid(PackedFamily):
    """The part of a family that handles a decoder with both attention layers and gated delta nets."""

    decoder_types: ClassVar[tuple[str, ...]] = ("qwen3_5_text", "qwen3_5_moe_text")
    layer_types = ("full_attention", "linear_attention")

    @property
    def recurrent_layers(self) -> list[int]:
        """The indices of the decoder layers that are gated delta nets."""
        return [layer for layer, kind in enumerate(self.text_config.layer_types) if kind == "linear_attention"]

    @property
    def recurrent_state_tokens(self) -> int:
        """The memory of one sample's float32 recurrent states, measured in tokens of bfloat16 KV cache."""
        config = self.text_config
        recurrent_count = len(self.recurrent_layers)
        attention_count = max(1, config.num_hidden_layers - recurrent_count)
        state_elements = config.linear_num_value_heads * config.linear_key_head_dim * config.linear_value_head_dim
        state_bytes = recurrent_count * state_elements * _FLOAT32_BYTES
        kv_bytes_per_token = attention_count * 2 * self.key_heads * config.head_dim * _BFLOAT16_BYTES
        return state_bytes // kv_bytes_per_token

    def prepare_kernels(self, device: torch.device, dtype: torch.dtype) -> str:
        """Test flash-linear-attention's kernels on a GPU, and return a warning if they are unusable, or else ""."""
        if device.type != "cuda":
            return ""
        config = self.text_config
        heads = Heads(config.linear_num_value_heads, config.linear_key_head_dim, config.linear_value_head_dim)
        reason = why_no_kernels(device, dtype, heads)
        if reason:
            return f"Its recurrent layers run in plain torch, which is slower: {reason}."
        return ""

    def adapt_decoder(self, decoder: Any) -> None:
        """Patch the decoder's gated delta nets in place to accept `opsd_recurrence`, which handles packed sequences."""
        for layer in self.recurrent_layers:
            net = decoder.layers[layer].linear_attn
            is_patched = type(net).__module__ == __name__
            if not is_patched:
                net.__class__ = _subclass_with_recurrence(net.__class__)
            declare_external_weights(net, net.conv1d.parameters())  # the scan uses them without calling `conv1d`


class Qwen35(Hybrid, Qwen3VL):
    """The family of multimodal Qwen3.5 models."""

    model_types = ("qwen3_5", "qwen3_5_moe")


class Qwen35Text(Hybrid, Text):
    """The family of text-only Qwen3.5 models."""

    model_types = Hybrid.decoder_types


@cache
def _subclass_with_recurrence(net_class: Any) -> type:
    """Subclass transformers' gated delta net so that its forward accepts an optional `opsd_recurrence`.

    That object decides from which state each part of a packed sequence is scanned. Without it, nothing changes.
    """

    def forward(net: Any, hidden_states: Tensor, *, opsd_recurrence: Recurrence | None = None, **kwargs: Any) -> Tensor:
        if opsd_recurrence is None:
            return net_class.forward(net, hidden_states, **kwargs)
        return _forward_with_recurrence(net, hidden_states, opsd_recurrence)

    return type(net_class.__name__, (net_class,), {"forward": forward, "__module__": __name__})


def _forward_with_recurrence(net: Any, hidden: Tensor, recurrence: Recurrence) -> Tensor:
    """Run a gated delta net on [1, tokens, hidden], leaving its scan over the tokens to `recurrence`."""
    # The convolution's inputs, the decay and beta: [1, tokens, channels].
    inputs = torch.cat([net.in_proj_qkv(hidden), net.in_proj_a(hidden), net.in_proj_b(hidden)], dim=-1)
    output = recurrence(net.layer_idx, scan_of(net), inputs)  # [1, tokens, value heads * value dim]
    gate = net.in_proj_z(hidden)  # the same shape
    normed = net.norm(output.reshape(-1, net.head_v_dim), gate.reshape(-1, net.head_v_dim))
    return net.out_proj(normed.reshape(gate.shape))
