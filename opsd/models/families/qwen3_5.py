"""Qwen3.5, with or without Qwen3-VL's tower. Three layers in four are gated delta nets, which are recurrent."""

from functools import cache
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn.functional import softplus
from transformers.activations import ACT2FN

from opsd.distributed import borrow_weights
from opsd.models.families.packed import PackedFamily
from opsd.models.families.qwen3_vl import Qwen3VL
from opsd.models.families.text import Text
from opsd.models.layers.delta_rule import Heads, delta_rule, why_no_kernels
from opsd.types import Recurrence, RecurrentState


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
    """Each weight is read once, however many scans there are, so that gradients arrive in one order on all ranks."""
    inputs = torch.cat([net.in_proj_qkv(hidden), net.in_proj_a(hidden), net.in_proj_b(hidden)], dim=-1)
    taps, rate, bias = net.conv1d.weight[:, 0].T.contiguous(), -net.A_log.float().exp(), net.dt_bias.clone()

    def scan(inputs: Tensor, state: RecurrentState | None) -> tuple[Tensor, RecurrentState]:
        """The state is the convolution's last inputs, and the delta rule's matrices."""
        mixed, decay, beta = inputs.split([net.conv_dim, net.num_v_heads, net.num_v_heads], dim=-1)
        recent, matrices = state or (mixed.new_zeros(len(mixed), len(taps) - 1, net.conv_dim), None)
        window, tokens = torch.cat([recent, mixed], dim=1), mixed.shape[1]
        mixed = ACT2FN[net.activation](_convolve(window, taps))
        query, key, value = mixed.split([net.key_dim, net.key_dim, net.value_dim], dim=-1)
        query, key = (each.unflatten(-1, (-1, net.head_k_dim)) for each in (query, key))
        gates = rate * softplus(decay.float() + bias), beta.sigmoid()
        output, matrices = delta_rule(query, key, value.unflatten(-1, (-1, net.head_v_dim)), *gates, matrices)
        return output.flatten(2), (window[:, tokens:].clone(), matrices)  # a view would keep the whole window

    output, gate = recurrence(net.layer_idx, scan, inputs), net.in_proj_z(hidden)
    normed = net.norm(output.reshape(-1, net.head_v_dim), gate.reshape(-1, net.head_v_dim))
    return net.out_proj(normed.reshape(gate.shape))


def _convolve(window: Tensor, taps: Tensor) -> Tensor:
    """Along the tokens of [sequences, tokens, channels], in float32. The first `len(taps) - 1` get no output."""
    tokens = window.shape[1] - len(taps) + 1
    total = window[:, :tokens] * taps[0].float()
    for shift in range(1, len(taps)):
        total = total.addcmul(window[:, shift : shift + tokens], taps[shift])
    return total.to(window.dtype)
