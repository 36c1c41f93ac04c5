"""Keys and values for sampling, with each prompt's held once for all of its samples."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from opsd.models.attention import Attention, PackedAttention, additive_mask
from opsd.types import Segment


class GroupCache:
    """One row of slots for each prompt: the prompt, then one slot for each sample at each step.

    A prompt's samples attend to its row together, and a mask hides each from the others. A step is therefore one
    fused call a layer, and reads each prompt's keys once.
    """

    def __init__(
        self, prompt_lengths: Sequence[int], samples: int, steps: int, device: torch.device, dtype: torch.dtype
    ) -> None:
        self._lengths = list(prompt_lengths)
        self._samples = samples
        self._first_step_slot = max(prompt_lengths)
        self._slots = self._first_step_slot + samples * steps
        self._device, self._dtype = device, dtype
        self._layers: dict[int, Tensor] = {}  # [key or value, prompts, heads, slots, dim]
        self._mask: Tensor | None = None

    def prefill_attention(self, prompts: Sequence[int]) -> Attention:
        """Attention for a packed row of these prompts, which also stores their keys and values."""
        lengths = [self._lengths[prompt] for prompt in prompts]
        packed = PackedAttention([Segment(length, ()) for length in lengths], self._device, self._dtype)

        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
            if layer not in self._layers:
                self._layers[layer] = key.new_zeros(2, len(self._lengths), key.shape[1], self._slots, key.shape[3])
            for prompt, states in zip(prompts, torch.cat([key, value]).split(lengths, dim=2), strict=True):
                self._layers[layer][:, prompt, :, : states.shape[2]] = states
            return packed(layer, query, key, value, scale)

        return attend

    def step_attention(self, step: int) -> Attention:
        """Attention for one new token of every sample. Steps count from 0."""
        start = self._first_step_slot + step * self._samples
        end = start + self._samples

        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
            keys, values = self._layers[layer][:, :, :, :end]
            keys[:, :, start:], values[:, :, start:] = key, value
            # Query heads that share a key head become extra queries of it, so no key is copied.
            folded = query.reshape(len(query), key.shape[1], -1, query.shape[3])
            mask = self._folded_mask(query.shape[1] // key.shape[1])[..., :end]
            output = scaled_dot_product_attention(folded, keys, values, attn_mask=mask, scale=scale)
            return output.reshape(query.shape).transpose(1, 2)

        return attend

    def _folded_mask(self, heads_per_key: int) -> Tensor:
        """[prompts, 1, heads_per_key * samples, slots]"""
        if self._mask is None:
            slot = torch.arange(self._slots, device=self._device)
            sample = torch.arange(self._samples, device=self._device).repeat(heads_per_key)[:, None]
            in_prompt = slot < torch.tensor(self._lengths).to(self._device)[:, None, None, None]
            own = (slot >= self._first_step_slot) & ((slot - self._first_step_slot) % self._samples == sample)
            self._mask = additive_mask(in_prompt | own, self._dtype)
        return self._mask
