"""Keeps a frozen teacher's keys and values for each image, so that it need only read later questions about it."""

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
    held = {}
    for digest, prefix in prefixes.items():
        stored = store.get(digest)
        held[digest] = _read(prefix, backbone) if stored is None else stored.to(backbone.device)
    store.keep(held)
    layers = range(backbone.family.text_config.num_hidden_layers)
    states = {layer: [(each[layer, 0], each[layer, 1]) for each in held.values()] for layer in layers}
    return PrefixCache(tuple(prefixes.values()), states)


def _cut(prompt: Prompt, length: int) -> Prompt:
    positions = None if prompt.grid_positions is None else prompt.grid_positions[:, :length]
    return replace(prompt, ids=prompt.ids[:length], grid_positions=positions)


def _read(prefix: Prompt, backbone: PackedBackbone) -> Tensor:
    """[layers, key or value, 1, heads, tokens, dim]. It is read alone, so its rounding cannot depend on the others."""
    return torch.stack([torch.stack(prompts[0]) for prompts in backbone.prefill([prefix]).states.values()])
