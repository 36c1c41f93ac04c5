"""Extending transformers' decoder layers with two optional keyword arguments.

`opsd_halves` replaces the layer's computation with opsd's own, which can be compiled. `opsd_logits_indices` makes the
last layer skip its MLP at positions whose logits are not needed, which are nearly all of a prompt's.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

from torch import Tensor


def adapt_layers(decoder: Any) -> bool:
    """Patch a decoder's layers in place to accept the arguments `opsd_halves` and `opsd_logits_indices`.

    No state of a run is stored on the layers. Without these arguments they compute as before, and so does a copy.

    Returns:
        Whether the decoder's output then has only the positions in `opsd_logits_indices`. That needs a last layer
        with attention.
    """
    for layer in decoder.layers:
        is_patched = type(layer).__module__ == __name__
        if not is_patched:
            layer.__class__ = _adapted_subclass(layer.__class__)
    last_layer = decoder.layers[-1]
    last_layer.selects_positions = hasattr(last_layer, "self_attn")
    return last_layer.selects_positions


@cache
def _adapted_subclass(layer_class: Any) -> type:
    """Subclass a transformers decoder layer so that its forward accepts `opsd_halves` and `opsd_logits_indices`.

    The new forward must be that of a class, since transformers wraps it there for activation checkpointing.
    """

    def forward(
        layer: Any,
        hidden_states: Tensor,  # [1, tokens, hidden]
        *args: Any,
        opsd_halves: Callable[..., Tensor] | None = None,
        opsd_logits_indices: Tensor | None = None,  # [outputs]
        **kwargs: Any,
    ) -> Tensor:
        output_indices = opsd_logits_indices if layer.selects_positions else None
        if opsd_halves is not None:
            return opsd_halves(layer, hidden_states, output_indices, **kwargs)
        if output_indices is None:
            return layer_class.forward(layer, hidden_states, *args, **kwargs)

        attended, _ = layer.self_attn(hidden_states=layer.input_layernorm(hidden_states), **kwargs)
        states = (hidden_states + attended)[:, output_indices]  # [1, outputs, hidden]
        return states + layer.mlp(layer.post_attention_layernorm(states))

    members = {"forward": forward, "selects_positions": False, "__module__": __name__}
    return type(layer_class.__name__, (layer_class,), members)
