"""Samples on the plain path: one prompt at a time, with its samples side by side in the model's own cache."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from opsd.config import RolloutSettings
from opsd.models import PlainBackbone, TransformersCache
from opsd.rollout.episode import Episode
from opsd.rollout.requests import SampleState
from opsd.rollout.sampler import Sampler
from opsd.types import Prefill, Prompt, Trajectory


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
    ) -> list[tuple[Trajectory, ...]]:
        groups = []
        for prompt, group_seeds in zip(prompts, seeds, strict=True):
            batch_size = self._batch_size(prompt, settings)
            group: list[Trajectory] = []
            for start in range(0, len(group_seeds), batch_size):
                group += self._sample_batch(prompt, group_seeds[start : start + batch_size], settings)
            groups.append(tuple(group))
        return groups

    def play(self, episodes: Sequence[Episode], settings: RolloutSettings, prefill: Prefill | None = None) -> None:
        for episode in episodes:
            while True:
                history = episode.prompt.followed_by(episode.transcript)
                ((turn,),) = self.sample([history], [[episode.turn_seed]], settings.for_turn(episode.turn_cap))
                episode.end_turn(turn).result()
                if episode.observe() is None:
                    break

    def _batch_size(self, prompt: Prompt, settings: RolloutSettings) -> int:
        """Count the samples that fit the cache at once. Each has its own copy of the prompt there."""
        if not self.backbone.family.cache_branches:
            return 1
        return max(1, settings.cache_tokens // (len(prompt) + settings.max_new_tokens))

    def _sample_batch(self, prompt: Prompt, seeds: Sequence[int], settings: RolloutSettings) -> list[Trajectory]:
        cache = TransformersCache(self.backbone.stock, prompt)
        samples = [SampleState(seed) for seed in seeds]
        running = samples
        hidden = cache.hidden.expand(len(samples), -1)
        sources = [0] * len(samples)  # each one's row in the cache, which at first has only the prompt
        plan = self.sampler.plan(running, settings.max_new_tokens, settings)
        step = 0
        while True:
            self.sampler.record(running, [self.sampler.choose(hidden, plan, step)], settings)
            step += 1
            if any(sample.has_ended for sample in running):
                sources = [source for source, sample in zip(sources, running, strict=True) if not sample.has_ended]
                running = [sample for sample in running if not sample.has_ended]
                if not running:
                    return [self.sampler.trajectory(sample, settings) for sample in samples]
                plan = self.sampler.plan(running, settings.max_new_tokens - len(running[0].ids), settings)
                step = 0
            hidden = cache.advance(sources, [sample.ids[-1] for sample in running])
            sources = list(range(len(running)))
