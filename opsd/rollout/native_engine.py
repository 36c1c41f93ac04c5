"""Samples on the packed path: many prompts at once, each read once however many samples follow it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from opsd.batching import prefill_batches
from opsd.config import RolloutSettings
from opsd.models import PackedBackbone
from opsd.rollout.decoding import CudaGraphs, DecodeStep
from opsd.rollout.kv_cache import KVCache
from opsd.rollout.sampler import Sampler
from opsd.types import Completion, Prefill, Prompt


@dataclass(frozen=True)
class NativeEngine:
    backbone: PackedBackbone
    sampler: Sampler
    prefill_tokens: int
    graphs: CudaGraphs = field(default_factory=CudaGraphs)

    @torch.no_grad()
    def sample(
        self,
        prompts: Sequence[Prompt],
        seeds: Sequence[Sequence[int]],
        settings: RolloutSettings,
        prefill: Prefill | None = None,
    ) -> list[tuple[Completion, ...]]:
        results: dict[int, tuple[Completion, ...]] = {}
        for batch in _cache_batches(list(map(len, prompts)), self.backbone.family.recurrent_state_tokens, settings):
            own_seeds = [seed for index in batch for seed in seeds[index]]
            completions = self._sample_batch([prompts[index] for index in batch], own_seeds, settings, prefill)
            for row, index in enumerate(batch):
                first = row * settings.samples_per_prompt
                results[index] = tuple(completions[first : first + settings.samples_per_prompt])
        return [results[index] for index in range(len(prompts))]

    def _sample_batch(
        self,
        prompts: Sequence[Prompt],
        seeds: Sequence[int],
        settings: RolloutSettings,
        prefill: Prefill | None,
    ) -> list[Completion]:
        samples, steps, backbone = settings.samples_per_prompt, settings.max_new_tokens - 1, self.backbone
        cache = KVCache([len(prompt) for prompt in prompts], samples, steps, backbone.device, backbone.dtype)
        hidden = self._prefill(prompts, cache, prefill).repeat_interleave(samples, dim=0)
        positions = torch.tensor([prompt.next_position for prompt in prompts]).repeat_interleave(samples)
        decode: DecodeStep | None = None

        def advance(running: list[int], ids: list[int], step: int) -> Tensor:
            nonlocal decode
            if decode is None or not decode.suits(len(running)):
                decode = DecodeStep(backbone, cache, running, positions, self.graphs, steps - step)
            hidden = decode([ids[row] for row in decode.rows], step)
            return (
                hidden if len(running) == len(decode.rows) else hidden[np.searchsorted(decode.rows, running).tolist()]
            )

        return self.sampler.complete(hidden, advance, seeds, settings)

    def _prefill(self, prompts: Sequence[Prompt], cache: KVCache, prefill: Prefill | None = None) -> Tensor:
        """Fills the cache, and returns the hidden state at the end of each prompt."""
        hidden = self._store(prefill, prompts, cache) if prefill else {}
        unread = list(dict.fromkeys(prompt for index, prompt in enumerate(prompts) if index not in hidden))
        for batch in prefill_batches(unread, self.prefill_tokens):
            hidden |= self._store(self.backbone.prefill(batch), prompts, cache)
        return torch.stack([hidden[index] for index in range(len(prompts))])

    def _store(self, prefill: Prefill, prompts: Sequence[Prompt], cache: KVCache) -> dict[int, Tensor]:
        """Caches those of `prompts` that `prefill` has read, and returns their last hidden states by index."""
        numbers = {prompt: number for number, prompt in enumerate(prefill.prompts)}
        found = {index: numbers[prompt] for index, prompt in enumerate(prompts) if prompt in numbers}
        group, heads = self.backbone.sequence_group, self.backbone.family.key_heads
        for layer, states in prefill.states.items():
            for index, number in found.items():
                cache.store(layer, index, *(group.with_all_heads(each[0], heads) for each in states[number]))
        for layer, recurrent in prefill.recurrent.items():
            for index, number in found.items():
                cache.recurrent.store(layer, index, recurrent[number][len(prompts[index])])
        return {index: prefill.hidden[number] for index, number in found.items()}


def _cache_batches(lengths: Sequence[int], state_tokens: int, settings: RolloutSettings) -> Iterator[list[int]]:
    """Prompts of like length, as many at a time as the cache may hold, and at least one."""
    waiting = sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True)
    while waiting:
        slots = lengths[waiting[0]] + settings.samples_per_prompt * (settings.max_new_tokens + state_tokens)
        count = max(1, settings.max_cache_tokens // slots)
        yield waiting[:count]
        waiting = waiting[count:]
