"""Samples on the plain path: one prompt at a time, with its samples side by side in the model's own cache."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from opsd.config import RolloutSettings
from opsd.models import OwnCache, PlainBackbone
from opsd.rollout.requests import SampleState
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
            most = max(1, settings.cache_tokens // (len(prompt) + settings.max_new_tokens))
            most = most if self.backbone.family.cache_branches else 1
            batches = (own[start : start + most] for start in range(0, len(own), most))
            results.append(tuple(each for batch in batches for each in self._sample_batch(prompt, batch, settings)))
        return results

    def _sample_batch(self, prompt: Prompt, seeds: Sequence[int], settings: RolloutSettings) -> list[Completion]:
        cache, samples = OwnCache(self.backbone.own, prompt), [SampleState(np.random.default_rng(s)) for s in seeds]
        running, hidden = samples, cache.hidden
        while True:
            self.sampler.record(running, [self.sampler.choose(hidden, running, settings)], settings)
            rows = [row for row, sample in enumerate(running) if not sample.has_ended]
            if not rows:
                return [tuple(sample.ids) for sample in samples]
            sources = rows if len(hidden) > 1 else [0] * len(rows)  # at first, the cache has only the prompt
            running = [running[row] for row in rows]
            hidden = cache.advance(sources, [sample.ids[-1] for sample in running])
