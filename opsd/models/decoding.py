"""One new token of each sample through a decoder of Llama's kind, in about half of transformers' operations.

A decoding step is bound by the number of operations, on a CPU as on a GPU. It reads the modules' own weights.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from opsd.models.cpu_matmul import linear_for_few_rows
from opsd.types import Attention, Recurrence

Function = Callable[[Tensor], Tensor]


class DecodingStep(Protocol):
    def __call__(self, ids: Tensor, positions: Tensor, *, attention: Attention, recurrence: Recurrence) -> Tensor:
        """From [rows] to [rows, hidden].

        `attention` takes and gives [rows, heads, dim], and counts only the layers that attend.
        """


class LlamaStep:
    def __init__(self, decoder: Any) -> None:
        self._embed, self._rotary, self._norm = decoder.get_input_embeddings(), decoder.rotary_emb, decoder.norm
        self._layers = [_Layer.of(layer) for layer in decoder.layers]
        self._dim, self._scale = decoder.layers[0].self_attn.head_dim, decoder.layers[0].self_attn.scaling

    def __call__(self, ids: Tensor, positions: Tensor, *, attention: Attention, recurrence: Recurrence) -> Tensor:
        hidden, rows, dim = self._embed(ids), len(ids), self._dim
        # Where positions have several axes, a completion's are the same on each.
        cos, sin = (each.reshape(-1, rows, 1, dim)[0] for each in self._rotary(hidden, positions[None]))
        sin[..., : dim // 2].neg_()

        def rotated(states: Tensor) -> Tensor:
            return torch.addcmul(states * cos, states.roll(dim // 2, -1), sin)

        for number, layer in enumerate(self._layers):
            normed = layer.attention_norm(hidden)
            query = rotated(layer.query_norm(layer.query(normed).view(rows, -1, dim)))
            key = rotated(layer.key_norm(layer.key(normed).view(rows, -1, dim)))
            attended = attention(number, query, key, layer.value(normed).view(rows, -1, dim), self._scale)
            hidden += layer.output(attended.view(rows, -1))
            hidden += layer.mlp(layer.mlp_norm(hidden))
        return self._norm(hidden)


class _Layer(NamedTuple):
    attention_norm: Function
    query: Function
    key: Function
    value: Function
    output: Function
    query_norm: Function
    key_norm: Function
    mlp_norm: Function
    mlp: Function

    @classmethod
    def of(cls, layer: Any) -> "_Layer":
        own = layer.self_attn
        projections = (_linear(getattr(own, f"{name}_proj")) for name in "qkvo")
        norms = (_norm(getattr(own, f"{name}_norm", None)) for name in "qk")
        return cls._make(
            [_norm(layer.input_layernorm), *projections, *norms, _norm(layer.post_attention_layernorm), _mlp(layer.mlp)]
        )


def _linear(module: nn.Module) -> Function:
    """A layer with LoRA is called as it is."""
    return linear_for_few_rows(module.weight, module.bias) if isinstance(module, nn.Linear) else module


def _norm(module: Any) -> Function:
    if module is None:
        return lambda states: states
    weight = module.weight
    return partial(torch.rms_norm, normalized_shape=weight.shape, weight=weight, eps=module.variance_epsilon)


def _mlp(module: Any) -> Function:
    if not hasattr(module, "gate_proj"):  # a mixture of experts
        return lambda states: module(states[None])[0]
    gate, up, down = map(_linear, (module.gate_proj, module.up_proj, module.down_proj))
    activation = module.act_fn.forward
    return lambda states: down(activation(gate(states)).mul_(up(states)))
