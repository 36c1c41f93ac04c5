"""One new token of each sample through a decoder, in few operations. Their number bounds a step on any device."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol, Self

import torch
from torch import Tensor

from opsd.models.halves.layer import Layer, Projected, first_half, second_half
from opsd.models.halves.operations import signed
from opsd.models.halves.reading import Reader, is_recurrent
from opsd.models.layers.compiling import Compiler, compile_for_any_rows
from opsd.models.layers.delta_net import DeltaNetWeights, advance
from opsd.types import Attention, Recurrence, RecurrentState


class DecodingStep(Protocol):
    def __call__(self, ids: Tensor, positions: Tensor, *, attention: Attention, recurrence: Recurrence) -> Tensor:
        """Map the ids and positions of [rows] to hidden states of [rows, hidden].

        `attention` takes and gives [rows, heads, dim], and counts only the layers that attend. `recurrence` must hand
        its scan the states that it keeps, which the scan may update in place.
        """


def _sum_and_first_half(
    layer: Layer, hidden: Tensor, change: Tensor, cos: Tensor, signed_sin: Tensor
) -> tuple[Tensor, Projected]:
    """The sum that ends the layer before is taken here, where it compiles into the norm's kernel."""
    hidden = hidden + change
    return hidden, first_half(layer, hidden, cos, signed_sin)


@dataclass(frozen=True)
class StepFunctions:
    """All that a step computes in its layers, but for attention and experts."""

    first: Callable[..., tuple[Tensor, Projected]] = _sum_and_first_half
    advance: Callable[..., Tensor] = advance
    second: Callable[..., tuple[Tensor, Tensor]] = second_half

    @classmethod
    def compiled(cls, compiler: Compiler) -> Self:
        return cls(
            first=compile_for_any_rows(compiler, _sum_and_first_half),
            advance=compile_for_any_rows(compiler, advance),
            second=compile_for_any_rows(compiler, second_half),
        )


class LayerStep:
    """One layer's share of a step."""

    def __init__(self, module: Any, reader: Reader, functions: StepFunctions) -> None:
        self._module = module
        self._layer = reader.layer(module)
        self._functions = functions
        self.attends = not is_recurrent(module)
        if self.attends:
            self._scale: float = module.self_attn.scaling
        else:
            self._net = DeltaNetWeights.of(module.linear_attn)

    def __call__(
        self,
        hidden: Tensor,
        change: Tensor,
        rotation: tuple[Tensor, Tensor],
        attend: Callable[[Tensor, Tensor, Tensor, float], Tensor],
        recurrence: Recurrence,
    ) -> tuple[Tensor, Tensor]:
        """The layer's input is the sum of `hidden` and `change`, and its output is that of the two results."""
        hidden, (inputs, gate) = self._functions.first(self._layer, hidden, change, *rotation)
        if self.attends:
            query, key, value = inputs
            mixed = attend(query, key, value, self._scale)
        else:
            mixed = recurrence(self._module.linear_attn.layer_idx, self._scan, inputs[0][None])[0]
        hidden, change = self._functions.second(self._layer, hidden, mixed, gate)
        if self._layer.mlp is None:
            change = self._module.mlp(change[None])[0]
        return hidden, change

    def _scan(self, inputs: Tensor, state: RecurrentState | None) -> tuple[Tensor, RecurrentState]:
        assert state is not None
        return self._functions.advance(self._net, inputs[:, 0], *state)[:, None], state


class Rotary:
    """A decoder's rotary embedding for the tokens of completions, whose positions are the same on every axis."""

    def __init__(self, decoder: Any) -> None:
        self._module = decoder.rotary_emb
        frequencies = self._module.inv_freq.float()
        self._frequencies = torch.cat([-frequencies, frequencies])  # which signs the sines, and leaves the cosines

    def __call__(self, hidden: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Return the cosines and the signed sines for [rows] positions, as [rows, 1, width] in `hidden`'s dtype."""
        if self._module.rope_type == "dynamic":  # its frequencies follow the positions
            cos, sin = self._module(hidden, positions[None])
            return cos[0, :, None], signed(sin[0, :, None])
        angles = positions.view(-1, 1, 1) * self._frequencies
        cos = angles.cos()
        sin = angles.sin()
        if self._module.attention_scaling != 1:
            cos *= self._module.attention_scaling
            sin *= self._module.attention_scaling
        return cos.to(hidden.dtype), sin.to(hidden.dtype)


class LeanStep:
    """A `DecodingStep` for a decoder of Llama's kind, with the weights that `reader` finds there as this is built."""

    def __init__(self, decoder: Any, rotary: Rotary, reader: Reader, functions: StepFunctions) -> None:
        self._embed = decoder.get_input_embeddings()
        self._rotary = rotary
        self._layers = [LayerStep(module, reader, functions) for module in decoder.layers]
        self._norm = reader.norm(decoder.norm)

    def __call__(self, ids: Tensor, positions: Tensor, *, attention: Attention, recurrence: Recurrence) -> Tensor:
        hidden = self._embed(ids)
        change = torch.zeros_like(hidden)
        rotation = self._rotary(hidden, positions)
        attention_layer = 0
        for layer in self._layers:
            hidden, change = layer(hidden, change, rotation, partial(attention, attention_layer), recurrence)
            attention_layer += layer.attends
        return self._norm(hidden + change)
