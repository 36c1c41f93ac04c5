"""Gives transformers' layers a forward that can run them by their halves, and that narrows the last of them.

The last layer's MLP is skipped at positions whose output nothing reads, which are nearly all of a prompt's.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

from torch import Tensor


def adapt_layers(decoder: Any) -> bool:
    """Let a decoder take `opsd_halves` and `opsd_logits_indices`. Return whether it then gives only those positions.

    Nothing of a run is stored on the layers. Without these arguments they compute as they did, and so does a copy.
    """
    for layer in decoder.layers:
        if type(layer).__module__ != __name__:
            layer.__class__ = _adapted(layer.__class__)
    last_layer = decoder.layers[-1]
    last_layer.narrows = hasattr(last_layer, "self_attn")
    return last_layer.narrows


@cache
def _adapted(stock: Any) -> type:
    """Make a subclass, since transformers wraps a layer class's `forward` for activation checkpointing."""

    def forward(
        layer: Any,
        hidden_states: Tensor,
        *positional: Any,
        opsd_halves: Callable[..., Tensor] | None = None,
        opsd_logits_indices: Tensor | None = None,
        **arguments: Any,
    ) -> Tensor:
        kept = opsd_logits_indices if layer.narrows else None
        if opsd_halves is not None:
            return opsd_halves(layer, hidden_states, kept, **arguments)
        if kept is None:
            return stock.forward(layer, hidden_states, *positional, **arguments)
        attended, _ = layer.self_attn(hidden_states=layer.input_layernorm(hidden_states), **arguments)
        states = (hidden_states + attended)[:, kept]
        return states + layer.mlp(layer.post_attention_layernorm(states))

    return type(stock.__name__, (stock,), {"forward": forward, "narrows": False, "__module__": __name__})
