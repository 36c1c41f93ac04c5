"""Qwen3.5, with or without Qwen3-VL's tower. Three layers in four are gated delta nets, which are recurrent."""

from functools import cache
from typing import Any, ClassVar

import torch
from torch import Tensor

from opsd.distributed import borrow_weights
from opsd.models.families.packed import PackedFamily
from opsd.models.families.qwen3_vl import Qwen3VL
from opsd.models.families.text import Text
from opsd.models.layers.delta_net import scan_of
from opsd.models.layers.delta_rule import Heads, why_no_kernels
from opsd.types import Recurrence


class Hybrid(PackedFamily):
    decoder_types: ClassVar[tuple[str, ...]] = ("qwen3_5_text", "qwen3_5_moe_text")
    layer_types = ("full_attention", "linear_attention")

    @property
    def recurrent_layers(self) -> list[int]:
        return [layer for layer, kind in enumerate(self.text_config.layer_types) if kind == "linear_attention"]

    @property
    def recurrent_state_tokens(self) -> int:
        """A state is float32, and keys and values are counted in bfloat16."""
        text, recurrent = self.text_config, len(self.recurrent_layers)
        state = 4 * recurrent * text.linear_num_value_heads * text.linear_key_head_dim * text.linear_value_head_dim
        return state // (4 * max(1, text.num_hidden_layers - recurrent) * self.key_heads * text.head_dim)

    def prepare_kernels(self, device: torch.device, dtype: torch.dtype) -> str:
        text = self.text_config
        heads = Heads(text.linear_num_value_heads, text.linear_key_head_dim, text.linear_value_head_dim)
        if device.type == "cuda" and (reason := why_no_kernels(device, dtype, heads)):
            return f"Its recurrent layers run in plain torch, which is slower: {reason}."
        return ""

    def adapt_decoder(self, decoder: Any) -> None:
        for layer in self.recurrent_layers:
            net = decoder.layers[layer].linear_attn
            if type(net).__module__ != __name__:
                net.__class__ = _branching(net.__class__)
            borrow_weights(net, net.conv1d.parameters())


class Qwen35(Hybrid, Qwen3VL):
    model_types = ("qwen3_5", "qwen3_5_moe")


class Qwen35Text(Hybrid, Text):
    model_types = Hybrid.decoder_types


@cache
def _branching(stock: Any) -> type:
    """A gated delta net that leaves it to an `opsd_recurrence`, if it gets one, where each scan starts."""

    def forward(net: Any, hidden_states: Tensor, *, opsd_recurrence: Recurrence | None = None, **others: Any) -> Tensor:
        if opsd_recurrence is None:
            return stock.forward(net, hidden_states, **others)
        return _forward(net, hidden_states, opsd_recurrence)

    return type(stock.__name__, (stock,), {"forward": forward, "__module__": __name__})


def _forward(net: Any, hidden: Tensor, recurrence: Recurrence) -> Tensor:
    inputs = torch.cat([net.in_proj_qkv(hidden), net.in_proj_a(hidden), net.in_proj_b(hidden)], dim=-1)
    output = recurrence(net.layer_idx, scan_of(net), inputs)
    gate = net.in_proj_z(hidden)
    normed = net.norm(output.reshape(-1, net.head_v_dim), gate.reshape(-1, net.head_v_dim))
    return net.out_proj(normed.reshape(gate.shape))
