"""The lean decoding step: one new token of each sample through a decoder, in as few operations as possible.

On any device, the number of operations limits the speed of a decoding step.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol, Self

import torch
from torch import Tensor

from opsd.models.halves.layer import FunctionalLayer, Projected, first_half, second_half
from opsd.models.halves.operations import sign_sines
from opsd.models.halves.reading import LayerReader, is_recurrent
from opsd.models.layers.compiling import Compiler, compile_for_any_rows
from opsd.models.layers.delta_net import DeltaNetWeights, advance
from opsd.types import Attention, Recurrence, RecurrentState


class DecodingStep(Protocol):
    """A function that runs one new token of each sample through a decoder."""

    def __call__(self, ids: Tensor, positions: Tensor, *, attention: Attention, recurrence: Recurrence) -> Tensor:
        """Compute the final hidden states, [rows, hidden], for one new token of each sample.

        Args:
            ids: The new token of each sample, [rows].
            positions: Its position, [rows].
            attention: Attention over the KV cache, from inputs of [rows, heads, dim] to the same shape. Its layer
                index counts only the layers that have attention.
            recurrence: The recurrence. It must pass the scan its stored states, which the scan may update in place.
        """


def _add_and_run_first_half(
    layer: FunctionalLayer, hidden: Tensor, mlp_output: Tensor, cos: Tensor, signed_sin: Tensor
) -> tuple[Tensor, Projected]:
    """Finish the previous layer by adding its `mlp_output` to `hidden`, and run this layer's first half on the sum.

    The addition is deferred to here so that it compiles into the norm's kernel.

    Returns:
        The sum, [rows, hidden], and the result of `first_half`.
    """
    hidden = hidden + mlp_output
    return hidden, first_half(layer, hidden, cos, signed_sin)


@dataclass(frozen=True)
class StepFunctions:
    """The functions, eager or compiled, that compute a layer's decoding step apart from attention and experts."""

    first: Callable[..., tuple[Tensor, Projected]] = _add_and_run_first_half
    advance: Callable[..., Tensor] = advance  # the scan of a gated delta net
    second: Callable[..., tuple[Tensor, Tensor]] = second_half

    @classmethod
    def compiled(cls, compiler: Compiler) -> Self:
        """Return step functions that are compiled at their first call, for any number of rows."""
        return cls(
            first=compile_for_any_rows(compiler, _add_and_run_first_half),
            advance=compile_for_any_rows(compiler, advance),
            second=compile_for_any_rows(compiler, second_half),
        )


class LayerStep:
    """One decoder layer's part of a decoding step."""

    def __init__(self, module: Any, reader: LayerReader, functions: StepFunctions) -> None:
        self._module = module
        self._layer = reader.layer(module)
        self._functions = functions
        self.has_attention = not is_recurrent(module)
        if self.has_attention:
            self._attention_scale: float = module.self_attn.scaling
        else:
            self._delta_net_weights = DeltaNetWeights.of(module.linear_attn)

    def __call__(
        self,
        hidden: Tensor,
        mlp_output: Tensor,
        rotation: tuple[Tensor, Tensor],
        attend: Callable[[Tensor, Tensor, Tensor, float], Tensor],
        recurrence: Recurrence,
    ) -> tuple[Tensor, Tensor]:
        """Run the layer on one new token of each sample, leaving the final residual sum to the next layer.

        Args:
            hidden: The previous layer's residual stream, [rows, hidden].
            mlp_output: The previous layer's MLP output, [rows, hidden]. This layer's input is the sum of the two.
            rotation: The rotary cosines and signed sines, each [rows, 1, rotary width].
            attend: This layer's attention over the KV cache, called with the query, key, value and scale.
            recurrence: The recurrence that keeps the states of a gated delta net.

        Returns:
            This layer's residual stream and MLP output, whose sum is its output.
        """
        hidden, (inputs, gate) = self._functions.first(self._layer, hidden, mlp_output, *rotation)
        if self.has_attention:
            query, key, value = inputs
            mixed = attend(query, key, value, self._attention_scale)  # [rows, heads, dim]
        else:
            layer_index = self._module.linear_attn.layer_idx
            mixed = recurrence(layer_index, self._scan, inputs[0][None])[0]  # [rows, heads * dim]

        hidden, mlp_states = self._functions.second(self._layer, hidden, mixed, gate)
        if self._layer.mlp is None:  # `mlp_states` is then the input of transformers' MLP, and not the output
            return hidden, self._module.mlp(mlp_states[None])[0]
        return hidden, mlp_states

    def _scan(self, inputs: Tensor, state: RecurrentState | None) -> tuple[Tensor, RecurrentState]:
        """Advance a delta net's `state` in place by one token of [rows, 1, channels], and return [rows, 1, width]."""
        assert state is not None
        output = self._functions.advance(self._delta_net_weights, inputs[:, 0], *state)
        return output[:, None], state


class Rotary:
    """A decoder's rotary embedding in few operations, for generated tokens, which have one position on all axes."""

    def __init__(self, decoder: Any) -> None:
        self._module = decoder.rotary_emb
        frequencies = self._module.inv_freq.float()  # [rotary width / 2]
        # Negative frequencies negate the first half of the sines, as `apply_rotary` needs, and leave the cosines alone.
        self._frequencies = torch.cat([-frequencies, frequencies])

    def __call__(self, hidden: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Return the rotary cosines and signed sines of `positions`, as [rows, 1, width] in `hidden`'s dtype."""
        if self._module.rope_type == "dynamic":  # its frequencies depend on the positions, so they cannot be cached
            cos, sin = self._module(hidden, positions[None])
            return cos[0, :, None], sign_sines(sin[0, :, None])

        angles = positions.view(-1, 1, 1) * self._frequencies
        cos = angles.cos()
        sin = angles.sin()
        if self._module.attention_scaling != 1:
            cos *= self._module.attention_scaling
            sin *= self._module.attention_scaling
        return cos.to(hidden.dtype), sin.to(hidden.dtype)


class LeanStep:
    """A `DecodingStep` for a Llama-style decoder that bypasses transformers' modules.

    Its weights are those that `reader` extracts at construction, so it must be rebuilt after the model is updated.
    """

    def __init__(self, decoder: Any, rotary: Rotary, reader: LayerReader, functions: StepFunctions) -> None:
        self._embed = decoder.get_input_embeddings()
        self._rotary = rotary
        self._layers = [LayerStep(module, reader, functions) for module in decoder.layers]
        self._norm = reader.norm(decoder.norm)

    def __call__(self, ids: Tensor, positions: Tensor, *, attention: Attention, recurrence: Recurrence) -> Tensor:
        """Run one new token of each sample through the decoder, from `ids` of [rows] to states of [rows, hidden]."""
        hidden = self._embed(ids)
        mlp_output = torch.zeros_like(hidden)  # each layer begins by adding the MLP output of the one before
        rotation = self._rotary(hidden, positions)
        attention_index = 0  # the KV cache has entries only for the layers with attention
        for layer in self._layers:
            hidden, mlp_output = layer(hidden, mlp_output, rotation, partial(attention, attention_index), recurrence)
            if layer.has_attention:
                attention_index += 1
        return self._norm(hidden + mlp_output)
