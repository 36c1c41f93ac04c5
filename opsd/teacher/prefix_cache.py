"""A frozen teacher's KV cache for each image, so that later questions about that image need not compute it again."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, pairwise

import numpy as np
import torch
from torch import Tensor

from opsd.batching import shareable_prefix
from opsd.models import HostCache, PackedBackbone
from opsd.types import KVStates, PrefixCache, Prompt, RecurrentStates

# One prefix's states: its keys and its values, each [layers, 1, heads, tokens, dim], and then the tensors of its
# recurrent state, each [layers, ...].
_CacheEntry = tuple[Tensor, ...]


def cached_prefixes(prompts: Sequence[Prompt], backbone: PackedBackbone, store: HostCache) -> PrefixCache | None:
    """Return the cached layer states of the prompts' image prefixes, or None if no prompt has one.

    An image prefix is a prompt up to the end of its last image. One that `store` lacks is computed and added to it.
    """
    prefixes: dict[bytes, Prompt] = {}  # by digest
    for prompt in prompts:
        image_prefix = shareable_prefix(prompt)
        if image_prefix:
            prefixes[image_prefix.digest] = _truncate_prompt(prompt, image_prefix.length)
    if not prefixes:
        return None

    entries = []
    for digest, prefix in prefixes.items():
        stored_entry = store.get(digest)
        if stored_entry is None:
            entries.append(_compute_entry(prefix, backbone))
        else:
            entries.append(tuple(tensor.to(backbone.device) for tensor in stored_entry))
    store.put(dict(zip(prefixes, entries, strict=True)))
    return _join_entries(tuple(prefixes.values()), entries, backbone)


def _truncate_prompt(prompt: Prompt, length: int) -> Prompt:
    """Return a prompt's first `length` tokens, which must include all of its images."""
    positions = None if prompt.grid_positions is None else prompt.grid_positions[:, :length]
    return replace(prompt, ids=prompt.ids[:length], grid_positions=positions)


def _compute_entry(prefix: Prompt, backbone: PackedBackbone) -> _CacheEntry:
    """Run the model on a prefix, and return its keys, its values and its recurrent state, each stacked by layer.

    The prefix runs alone, so that its rounding cannot depend on which other prompts are in the batch.
    """
    prefill = backbone.prefill([prefix])
    length = len(prefix)
    # Under sequence parallelism the keys and values continue into padding, which is cut off here.
    attention_by_layer = [(keys[:, :, :length], values[:, :, :length]) for keys, values in prefill.states.values()]
    recurrent_by_layer = [states_by_prompt[0][length] for states_by_prompt in prefill.recurrent.values()]

    entry = [torch.stack(layer_tensors) for layer_tensors in zip(*attention_by_layer, strict=True)]
    entry += [torch.stack(layer_tensors) for layer_tensors in zip(*recurrent_by_layer, strict=True)]
    return tuple(entry)


def _join_entries(
    prefixes: tuple[Prompt, ...], entries: Sequence[_CacheEntry], backbone: PackedBackbone
) -> PrefixCache:
    """Concatenate several prefixes' stored states along the token axis into one `PrefixCache`."""
    lengths = [len(prefix) for prefix in prefixes]
    boundaries = accumulate(lengths, initial=0)
    rows = tuple(np.arange(start, end) for start, end in pairwise(boundaries))

    keys = torch.cat([entry[0] for entry in entries], dim=3)  # [layers, 1, heads, all prefixes' tokens, dim]
    values = torch.cat([entry[1] for entry in entries], dim=3)
    states: KVStates = {}
    for position, layer in enumerate(backbone.family.attention_layers):
        states[layer] = (keys[position], values[position])

    recurrent: RecurrentStates = {}
    for position, layer in enumerate(backbone.family.recurrent_layers):
        recurrent[layer] = []
        for length, entry in zip(lengths, entries, strict=True):
            final_state = tuple(tensor[position] for tensor in entry[2:])
            recurrent[layer].append({length: final_state})
    return PrefixCache(prefixes, rows, states, recurrent)
