"""Skips the last layer's MLP at positions whose output nothing reads, which are nearly all of a prompt's."""

from functools import cache
from typing import Any

from torch import Tensor


def narrow_last_layer(decoder: Any) -> bool:
    """Returns whether it could. The decoder then takes `opsd_logits_indices`, and gives only those positions."""
    layer = decoder.layers[-1]
    if not hasattr(layer, "self_attn"):
        return False
    if type(layer).__module__ != __name__:
        layer.__class__ = _narrowing(layer.__class__)
    return True


@cache
def _narrowing(stock: type) -> type:
    """A subclass, since transformers wraps a layer class's `forward` for activation checkpointing."""
    return type(stock.__name__, (stock,), {"forward": _forward, "__module__": __name__})


def _forward(
    layer: Any, hidden_states: Tensor, *, opsd_logits_indices: Tensor | None = None, **arguments: Any
) -> Tensor:
    states = hidden_states + layer.self_attn(hidden_states=layer.input_layernorm(hidden_states), **arguments)[0]
    if opsd_logits_indices is not None:
        states = states[:, opsd_logits_indices]
    return states + layer.mlp(layer.post_attention_layernorm(states))
