"""Keeps a frozen teacher's layer states for each image, so that it need only read later questions about it."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from opsd.batching import shareable_prefix
from opsd.models import HostCache, PackedBackbone
from opsd.types import PrefixCache, Prompt


def cached_prefixes(prompts: Sequence[Prompt], backbone: PackedBackbone, store: HostCache) -> PrefixCache:
    """The prompts' image prefixes. Those that `store` lacks are read now, and added to it."""
    prefixes = {each.digest: _cut(prompt, each.length) for prompt in prompts if (each := shareable_prefix(prompt))}
    text, held = backbone.family.text_config, []
    recurrent_layers = backbone.family.recurrent_layers
    attention_layers = [layer for layer in range(text.num_hidden_layers) if layer not in recurrent_layers]
    for digest, prefix in prefixes.items():
        stored = store.get(digest)
        held.append(_read(prefix, backbone) if stored is None else tuple(each.to(backbone.device) for each in stored))
    store.keep(dict(zip(prefixes, held, strict=True)))
    states = {layer: [(each[0][n], each[1][n]) for each in held] for n, layer in enumerate(attention_layers)}
    ends = [len(prefix) for prefix in prefixes.values()]
    recurrent = {
        layer: [{end: tuple(part[n] for part in each[2:])} for end, each in zip(ends, held, strict=True)]
        for n, layer in enumerate(recurrent_layers)
    }
    return PrefixCache(tuple(prefixes.values()), states, recurrent)


def _cut(prompt: Prompt, length: int) -> Prompt:
    positions = None if prompt.grid_positions is None else prompt.grid_positions[:, :length]
    return replace(prompt, ids=prompt.ids[:length], grid_positions=positions)


def _read(prefix: Prompt, backbone: PackedBackbone) -> tuple[Tensor, ...]:
    """Keys, values, then the parts of a recurrent state, each stacked by layer.

    A prefix is read alone, so that its rounding cannot depend on the others.
    """
    prefill = backbone.prefill([prefix])
    attention = [prompts[0] for prompts in prefill.states.values()]
    recurrent = [prompts[0][len(prefix)] for prompts in prefill.recurrent.values()]
    return tuple(torch.stack(part) for layers in (attention, recurrent) for part in zip(*layers, strict=True))
