"""Runs a decoder's layers by their halves over a packed sequence, for the student and its teachers alike."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from opsd.models.halves.layer import Layer, Projected, first_half, second_half
from opsd.models.halves.operations import signed
from opsd.models.halves.reading import Reader, is_recurrent
from opsd.models.layers.compiling import Compiler, compile_for_any_rows
from opsd.models.layers.delta_net import scan_of
from opsd.types import Attention, Recurrence


def _first_half(layer: Layer, hidden: Tensor, cos: Tensor, sin: Tensor) -> Projected:
    return first_half(layer, hidden, cos[:, None], signed(sin)[:, None])


@dataclass(frozen=True)
class Halves:
    """Takes the place of a layer's forward. One pair of functions serves all of a model's layers."""

    first: Callable[..., Projected] = _first_half
    second: Callable[..., tuple[Tensor, Tensor]] = second_half

    @classmethod
    def compiled(cls, compiler: Compiler) -> Self:
        return cls(compile_for_any_rows(compiler, _first_half), compile_for_any_rows(compiler, second_half))

    def __call__(
        self,
        module: Any,
        hidden_states: Tensor,
        kept: Tensor | None,
        *,
        position_embeddings: tuple[Tensor, Tensor],
        opsd_attention: Attention,
        opsd_recurrence: Recurrence,
        **_: Any,
    ) -> Tensor:
        """Map [1, tokens, hidden] to the layer's output, at the positions `kept` if they are given."""
        layer = Reader().layer(module)
        hidden = hidden_states.squeeze(0)  # indexing would copy the gradient
        if torch.is_grad_enabled() and not hidden.requires_grad:
            # Under LoRA only the first layer's input needs no gradient, which is not worth a compilation of its own.
            hidden = hidden.detach().requires_grad_()
        cos, sin = position_embeddings
        inputs, gate = self.first(layer, hidden, cos[0], sin[0])

        if is_recurrent(module):
            net = module.linear_attn
            mixed = opsd_recurrence(net.layer_idx, scan_of(net), inputs[0][None])
        else:
            query, key, value = (states[None].transpose(1, 2) for states in inputs)
            mixed = opsd_attention(module.self_attn.layer_idx, query, key, value, module.self_attn.scaling)
        mixed = mixed.squeeze(0).contiguous()

        if kept is not None:
            hidden = hidden[kept]
            mixed = mixed[kept]
            gate = None if gate is None else gate[kept]
        hidden, change = self.second(layer, hidden, mixed, gate)
        if layer.mlp is None:
            return hidden[None] + module.mlp(change[None])
        return (hidden + change)[None]
