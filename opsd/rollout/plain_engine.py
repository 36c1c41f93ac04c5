"""Samples on the plain path: one prompt at a time, with its samples side by side in the model's own cache."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from opsd.config import RolloutSettings
from opsd.models import OwnCache, PlainBackbone
from opsd.rollout.sampler import Sampler
from opsd.types import Completion, Prefill, Prompt


@dataclass(frozen=True)
class PlainEngine:
    backbone: PlainBackbone
    sampler: Sampler

    @torch.no_grad()
    def sample(
        self,
        prompts: Sequence[Prompt],
        seeds: Sequence[Sequence[int]],
        settings: RolloutSettings,
        prefill: Prefill | None = None,
    ) -> list[tuple[Completion, ...]]:
        results = []
        for prompt, own in zip(prompts, seeds, strict=True):
            # Each sample has its own copy of the prompt in this cache.
            most = max(1, settings.max_cache_tokens // (len(prompt) + settings.max_new_tokens))
            most = most if self.backbone.family.cache_branches else 1
            batches = (own[start : start + most] for start in range(0, len(own), most))
            results.append(tuple(each for batch in batches for each in self._sample_batch(prompt, batch, settings)))
        return results

    def _sample_batch(self, prompt: Prompt, seeds: Sequence[int], settings: RolloutSettings) -> list[Completion]:
        cache = OwnCache(self.backbone.own, prompt)
        places = dict.fromkeys(range(len(seeds)), 0)  # each sample's sequence in the cache

        def advance(running: list[int], ids: list[int], step: int) -> Tensor:
            sources = [places[row] for row in running]
            places.update((row, place) for place, row in enumerate(running))
            return cache.advance(sources, [ids[row] for row in running])

        return self.sampler.complete(cache.hidden.repeat(len(seeds), 1), advance, seeds, settings)
