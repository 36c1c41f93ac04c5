"""One new token of each sample through a decoder of Llama's kind, in about half of transformers' operations.

A decoding step is bound by the number of operations, on a CPU as on a GPU.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from opsd.models.layers.cpu_matmul import linears_for_few_rows
from opsd.types import Attention, Recurrence

Function = Callable[[Tensor], Tensor]
Linears = Callable[[Tensor], Sequence[Tensor]]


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
            query, key, value = (each.view(rows, -1, dim) for each in layer.projections(layer.attention_norm(hidden)))
            attended = attention(
                number, rotated(layer.query_norm(query)), rotated(layer.key_norm(key)), value, self._scale
            )
            hidden += layer.output(attended.view(rows, -1))[0]
            hidden += layer.mlp(layer.mlp_norm(hidden))
        return self._norm(hidden)


class _Layer(NamedTuple):
    attention_norm: Function
    projections: Linears
    query_norm: Function
    key_norm: Function
    output: Linears
    mlp_norm: Function
    mlp: Function

    @classmethod
    def of(cls, layer: Any) -> "_Layer":
        own = layer.self_attn
        return cls(
            attention_norm=_norm(layer.input_layernorm),
            projections=_linears(own.q_proj, own.k_proj, own.v_proj),
            query_norm=_norm(getattr(own, "q_norm", None)),
            key_norm=_norm(getattr(own, "k_norm", None)),
            output=_linears(own.o_proj),
            mlp_norm=_norm(layer.post_attention_layernorm),
            mlp=_mlp(layer.mlp),
        )


def _linears(*modules: Any) -> Linears:
    """Layers with LoRA are called as they are."""
    if all(isinstance(module, nn.Linear) for module in modules):
        return linears_for_few_rows(modules)
    return lambda states: [module(states) for module in modules]


def _norm(module: Any) -> Function:
    if module is None:
        return lambda states: states
    weight, epsilon = module.weight, module.variance_epsilon
    if not (weight.is_cpu and weight.dtype == torch.float32):
        return partial(torch.rms_norm, normalized_shape=weight.shape, weight=weight, eps=epsilon)
    least, share = weight.new_tensor(epsilon), 1 / len(weight)

    def normed(states: Tensor) -> Tensor:
        """A CPU has no fused kernel, and torch's own steps take twice as long."""
        length = torch.linalg.vector_norm(states, dim=-1, keepdim=True)
        return (states * torch.addcmul(least, length, length, value=share).rsqrt_()).mul_(weight)

    return normed


def _mlp(module: Any) -> Function:
    if not hasattr(module, "gate_proj"):  # a mixture of experts
        return lambda states: module(states[None])[0]
    widen, narrow, activation = (
        _linears(module.gate_proj, module.up_proj),
        _linears(module.down_proj),
        module.act_fn.forward,
    )

    def mlp(states: Tensor) -> Tensor:
        gate, up = widen(states)
        return narrow(activation(gate).mul_(up))[0]

    return mlp
