"""Keys and values for sampling, with each prompt's held once for all of its samples."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from opsd.models import additive_mask
from opsd.rollout.recurrent_cache import RecurrentCache
from opsd.types import Attention


class KVCache:
    """One row of slots for each prompt, set aside at the start: the prompt, then a slot for each sample at each step.

    A prompt's samples attend to its row together, and a mask hides each from the others. A step is therefore one
    fused call a layer, and reads each prompt's keys once.
    """

    def __init__(
        self, prompt_lengths: Sequence[int], samples: int, steps: int, device: torch.device, dtype: torch.dtype
    ) -> None:
        self._lengths = list(prompt_lengths)
        self._held = list(range(len(prompt_lengths)))  # the prompts that still have a row
        self._samples = samples
        self._first_step_slot = max(prompt_lengths)
        self._slots = self._first_step_slot + samples * steps
        self._device, self._dtype = device, dtype
        self._layers: dict[int, Tensor] = {}  # [key or value, prompts, heads, slots, dim]
        self._mask: Tensor | None = None
        self.recurrent = RecurrentCache(len(prompt_lengths), samples)

    def store(self, layer: int, prompt: int, keys: Tensor, values: Tensor) -> None:
        """Each is [heads, the prompt's tokens, dim]."""
        heads, length, dim = keys.shape
        if layer not in self._layers:
            self._layers[layer] = keys.new_zeros(2, len(self._lengths), heads, self._slots, dim)
        self._layers[layer][0, prompt, :, :length] = keys
        self._layers[layer][1, prompt, :, :length] = values

    def places_of(self, rows: Sequence[int]) -> Tensor | None:
        """Each of these samples' index among those of the prompts still held. None if that is all of them.

        Prompts with no sample left are dropped once they fill half of the cache. Before that, the copy does not pay.
        """
        self.recurrent.keep(rows)
        needed = sorted({row // self._samples for row in rows})
        if len(needed) <= len(self._held) / 2:
            kept = torch.tensor([self._held.index(prompt) for prompt in needed]).to(self._device)
            for layer, states in self._layers.items():
                self._layers[layer] = states[:, kept]
            self._held, self._mask = needed, None
        if len(rows) == len(self._held) * self._samples:
            return None
        first = {prompt: number * self._samples for number, prompt in enumerate(self._held)}
        return torch.tensor([first[row // self._samples] + row % self._samples for row in rows]).to(self._device)

    def step_attention(self, step: int | Tensor, places: Tensor | None) -> Attention:
        """Attention for one new token of each sample at `places`. Steps count from 0.

        A step that is a tensor gives the same shapes at every step, as a CUDA graph needs.
        """
        start = self._first_step_slot + step * self._samples
        slots, end = start + torch.arange(self._samples, device=self._device), start + self._samples
        reach = slice(end if isinstance(end, int) else None)
        masks: list[Tensor] = []  # one, for all layers

        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
            query, key, value = (self._by_prompt(each, places) for each in (query, key, value))
            keys, values = self._layers[layer]
            keys.index_copy_(2, slots, key)
            values.index_copy_(2, slots, value)
            if not masks:
                masks.append(self._mask_before(end, query.shape[1] // key.shape[1]))
            # Query heads that share a key head become extra queries of it, so no key is copied.
            folded = query.reshape(len(query), key.shape[1], -1, query.shape[3])
            output = scaled_dot_product_attention(folded, keys[:, :, reach], values[:, :, reach], masks[0], scale=scale)
            rows = output.reshape(query.shape).transpose(1, 2).flatten(0, 1)
            return (rows if places is None else rows[places])[None]

        return attend

    def _by_prompt(self, states: Tensor, places: Tensor | None) -> Tensor:
        """From [1, heads, rows, dim] to [prompts, heads, samples, dim], with zeros for samples that have ended."""
        rows = states[0].transpose(0, 1)
        if places is not None:
            rows = rows.new_zeros(len(self._held) * self._samples, *rows.shape[1:]).index_copy_(0, places, rows)
        return rows.unflatten(0, (-1, self._samples)).transpose(1, 2)

    def _mask_before(self, end: int | Tensor, heads_per_key: int) -> Tensor:
        """[prompts, 1, heads_per_key * samples, slots]"""
        slot = torch.arange(self._slots, device=self._device)
        if self._mask is None:
            sample = torch.arange(self._samples, device=self._device).repeat(heads_per_key)[:, None]
            lengths = torch.tensor([self._lengths[prompt] for prompt in self._held]).to(self._device)
            own = (slot >= self._first_step_slot) & ((slot - self._first_step_slot) % self._samples == sample)
            self._mask = additive_mask((slot < lengths[:, None, None, None]) | own, self._dtype)
        if isinstance(end, int):
            return self._mask[..., :end]
        return additive_mask((self._mask == 0) & (slot < end), self._dtype)
