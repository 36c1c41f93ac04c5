"""Keeps a frozen teacher's layer states for each image, so that it need only read later questions about it."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, pairwise

import numpy as np
import torch
from torch import Tensor

from opsd.batching import shareable_prefix
from opsd.models import HostCache, PackedBackbone
from opsd.types import KVStates, PrefixCache, Prompt, RecurrentStates


def cached_prefixes(prompts: Sequence[Prompt], backbone: PackedBackbone, store: HostCache) -> PrefixCache | None:
    """Return the states of the prompts' image prefixes. Those that `store` lacks are read now, and added to it."""
    prefixes: dict[bytes, Prompt] = {}
    for prompt in prompts:
        if image_prefix := shareable_prefix(prompt):
            prefixes[image_prefix.digest] = _cut(prompt, image_prefix.length)
    if not prefixes:
        return None
    entries = []
    for digest, prefix in prefixes.items():
        stored = store.get(digest)
        entries.append(
            _read(prefix, backbone) if stored is None else tuple(part.to(backbone.device) for part in stored)
        )
    store.keep(dict(zip(prefixes, entries, strict=True)))

    lengths = [len(prefix) for prefix in prefixes.values()]
    rows = tuple(np.arange(start, end) for start, end in pairwise(accumulate(lengths, initial=0)))
    keys = torch.cat([entry[0] for entry in entries], dim=3)
    values = torch.cat([entry[1] for entry in entries], dim=3)
    states: KVStates = {}
    for number, layer in enumerate(backbone.family.attention_layers):
        states[layer] = keys[number], values[number]
    recurrent: RecurrentStates = {}
    for number, layer in enumerate(backbone.family.recurrent_layers):
        ends = [tuple(part[number] for part in entry[2:]) for entry in entries]
        recurrent[layer] = [{length: state} for length, state in zip(lengths, ends, strict=True)]
    return PrefixCache(tuple(prefixes.values()), rows, states, recurrent)


def _cut(prompt: Prompt, length: int) -> Prompt:
    positions = None if prompt.grid_positions is None else prompt.grid_positions[:, :length]
    return replace(prompt, ids=prompt.ids[:length], grid_positions=positions)


def _read(prefix: Prompt, backbone: PackedBackbone) -> tuple[Tensor, ...]:
    """Return a prefix's keys, its values, and then the parts of its recurrent state, each stacked by layer.

    A prefix is read alone, so that its rounding cannot depend on the others.
    """
    prefill = backbone.prefill([prefix])
    # Under sequence parallelism, the states go on into the padding.
    attention = [tuple(part[:, :, : len(prefix)] for part in pair) for pair in prefill.states.values()]
    recurrent = [prompts[0][len(prefix)] for prompts in prefill.recurrent.values()]
    return tuple(torch.stack(part) for layers in (attention, recurrent) for part in zip(*layers, strict=True))
