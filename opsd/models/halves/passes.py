"""Running a decoder layer over a packed sequence by its two halves, for the student and its teachers alike."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from opsd.models.halves.layer import FunctionalLayer, Projected, first_half, second_half
from opsd.models.halves.operations import sign_sines
from opsd.models.halves.reading import LayerReader, is_recurrent
from opsd.models.layers.compiling import Compiler, compile_for_any_rows
from opsd.models.layers.delta_net import scan_of
from opsd.types import Attention, Recurrence


def _first_half_with_plain_rotary(layer: FunctionalLayer, hidden: Tensor, cos: Tensor, sin: Tensor) -> Projected:
    """Call `first_half` with transformers' rotary `cos` and `sin`, [tokens, width], converted to the form it needs."""
    return first_half(layer, hidden, cos[:, None], sign_sines(sin)[:, None])


@dataclass(frozen=True)
class Halves:
    """A replacement for a decoder layer's forward, from the functions that run before and after attention.

    The functions take the weights as an argument, so one pair serves all of a model's layers.
    """

    first: Callable[..., Projected] = _first_half_with_plain_rotary
    second: Callable[..., tuple[Tensor, Tensor]] = second_half

    @classmethod
    def compiled(cls, compiler: Compiler) -> Self:
        """Return halves whose two functions are compiled at their first call, for any number of tokens."""
        return cls(
            first=compile_for_any_rows(compiler, _first_half_with_plain_rotary),
            second=compile_for_any_rows(compiler, second_half),
        )

    def __call__(
        self,
        module: Any,
        hidden_states: Tensor,
        output_indices: Tensor | None,
        *,
        position_embeddings: tuple[Tensor, Tensor],
        opsd_attention: Attention,
        opsd_recurrence: Recurrence,
        **_: Any,
    ) -> Tensor:
        """Run one transformers decoder layer over a packed sequence: first half, attention or recurrence, second half.

        Args:
            module: The layer, which supplies the weights.
            hidden_states: Its input, [1, tokens, hidden].
            output_indices: The only positions for which to run the second half, or `None` for all.
            position_embeddings: The rotary cosines and sines, each [1, tokens, rotary width].
            opsd_attention: The attention over this packed sequence.
            opsd_recurrence: The recurrence over this packed sequence.

        Returns:
            The layer's output at those positions, [1, positions, hidden].
        """
        layer = LayerReader().layer(module)
        hidden = hidden_states.squeeze(0)  # [tokens, hidden]; indexing would copy the gradient
        if torch.is_grad_enabled() and not hidden.requires_grad:
            # Under LoRA only the first layer's input needs no gradient, which is not worth a compilation of its own.
            hidden = hidden.detach().requires_grad_()
        cos, sin = position_embeddings
        inputs, gate = self.first(layer, hidden, cos[0], sin[0])

        if is_recurrent(module):
            net = module.linear_attn
            mixed = opsd_recurrence(net.layer_idx, scan_of(net), inputs[0][None])  # [1, tokens, heads * dim]
        else:
            attention = module.self_attn
            query, key, value = inputs
            query = query[None].transpose(1, 2)  # [1, heads, tokens, dim]
            key = key[None].transpose(1, 2)
            value = value[None].transpose(1, 2)
            mixed = opsd_attention(attention.layer_idx, query, key, value, attention.scaling)  # [1, tokens, heads, dim]
        mixed = mixed.squeeze(0).contiguous()

        if output_indices is not None:
            hidden = hidden[output_indices]
            mixed = mixed[output_indices]
            gate = None if gate is None else gate[output_indices]
        hidden, mlp_states = self.second(layer, hidden, mixed, gate)
        if layer.mlp is None:  # `mlp_states` is then the input of transformers' MLP, and not the output
            return hidden[None] + module.mlp(mlp_states[None])
        return (hidden + mlp_states)[None]
