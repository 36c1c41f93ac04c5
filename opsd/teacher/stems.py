"""Keeps a frozen teacher's keys and values for each image, so that it need only read later questions about it."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from opsd.batching.packing import pack, shareable_stem
from opsd.models.attention import PromptStates
from opsd.models.host_store import HostStore
from opsd.models.network import EarlierPrompts, Network
from opsd.types import Prompt


def known_stems(prompts: Sequence[Prompt], network: Network, store: HostStore) -> EarlierPrompts:
    """The prompts' stems, from the store or read now."""
    stems = {stem.digest: _cut(prompt, stem.length) for prompt in prompts if (stem := shareable_stem(prompt))}
    found = {digest: store.get(digest) for digest in stems}
    held = {key: _read(stems[key], network) if each is None else each.to(network.device) for key, each in found.items()}
    store.keep(held)
    layers = range(network.family.text_config.num_hidden_layers)
    states = {layer: [(each[layer, 0], each[layer, 1]) for each in held.values()] for layer in layers}
    return EarlierPrompts(tuple(stems.values()), states)


def _cut(prompt: Prompt, length: int) -> Prompt:
    positions = None if prompt.grid_positions is None else prompt.grid_positions[:, :length]
    return replace(prompt, ids=prompt.ids[:length], grid_positions=positions)


def _read(stem: Prompt, network: Network) -> Tensor:
    """[layers, key or value, 1, heads, tokens, dim]. Alone, so that no bit depends on which others were stored."""
    states: PromptStates = {}
    network(row=pack([(stem, ())]), record=states)
    return torch.stack([torch.stack(prompts[0]) for prompts in states.values()])
