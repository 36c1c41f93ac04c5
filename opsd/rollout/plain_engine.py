"""The rollout engine for any transformers model, which samples one prompt at a time with the model's own KV cache."""

from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from queue import SimpleQueue
from typing import Any, NamedTuple

import torch

from opsd.config import RolloutSettings
from opsd.models import PlainBackbone, TransformersCache
from opsd.rollout.episode import Episode
from opsd.rollout.repetition import SeenIds, initial_seen_ids
from opsd.rollout.requests import SampleState
from opsd.rollout.sampler import Sampler
from opsd.types import Prefill, Prompt, Trajectory


class _EndedSample(NamedTuple):
    """A sample that has just drawn its last token."""

    seed_index: int  # its place among the seeds of its batch
    row: int  # its row in the KV cache, which has all of its tokens but the last
    trajectory: Trajectory


@dataclass(frozen=True)
class PlainEngine:
    """A `RolloutEngine` that calls the model's transformers forward pass. Only samples of one prompt share a batch."""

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
        """Sample a group of completions for each prompt, one per seed, in batches that fit the KV cache.

        This engine cannot reuse a `prefill`, and ignores it.
        """
        groups = []
        for prompt, group_seeds in zip(prompts, seeds, strict=True):
            batch_size = self.batch_size(prompt, settings)
            group: list[Trajectory] = []
            for start in range(0, len(group_seeds), batch_size):
                group += self._sample_batch(prompt, group_seeds[start : start + batch_size], settings)
            groups.append(tuple(group))
        return groups

    @torch.no_grad()
    def play(self, episodes: Sequence[Episode], settings: RolloutSettings, prefill: Prefill | None = None) -> None:
        """Sample the turns of every episode until it ends. This engine cannot reuse a `prefill`, and ignores it."""
        _EpisodeLoop(self, settings).run(episodes)

    def batch_size(self, prompt: Prompt, settings: RolloutSettings) -> int:
        """Return how many samples of a prompt can be decoded together within the KV cache's token budget.

        Each sample has a copy of the prompt in the cache. A model whose cache cannot be copied to several rows decodes
        one sample at a time.
        """
        if not self.backbone.family.cache_branches:
            return 1
        tokens_per_sample = len(prompt) + settings.max_new_tokens
        return max(1, settings.cache_tokens // tokens_per_sample)

    def decode(
        self, cache: TransformersCache, seen_ids: SeenIds | None, seeds: Sequence[int], settings: RolloutSettings
    ) -> Iterator[_EndedSample]:
        """Decode one sample per seed in a batch, each continuing the single sequence that is in `cache`.

        Args:
            cache: A KV cache with one prefilled sequence.
            seen_ids: That sequence's ids for the repetition penalty, or None if there is no penalty.
            seeds: One seed per sample.
            settings: The sampling settings.

        Yields:
            Each sample as it ends. Its row is still in the cache then, so the caller can copy it.
        """
        samples = [SampleState(seed, seen_ids=seen_ids) for seed in seeds]
        running = samples
        hidden = cache.hidden.expand(len(samples), -1)  # [running, hidden]
        rows = [0] * len(samples)  # each running sample's row in the cache, which at first has only the prompt
        plan = self.sampler.plan(running, settings.max_new_tokens, settings)
        step = 0
        while True:
            tokens = self.sampler.choose(hidden, plan, step)  # [running]
            self.sampler.record(running, [tokens], settings)
            step += 1

            if any(sample.has_ended for sample in running):
                for row, sample in zip(rows, running, strict=True):
                    if sample.has_ended:
                        yield _EndedSample(samples.index(sample), row, self.sampler.trajectory(sample, settings))
                rows = [row for row, sample in zip(rows, running, strict=True) if not sample.has_ended]
                running = [sample for sample in running if not sample.has_ended]
                if not running:
                    return
                # A plan belongs to one batch of samples, so the smaller batch needs a new one.
                steps_left = settings.max_new_tokens - len(running[0].ids)
                plan = self.sampler.plan(running, steps_left, settings)
                step = 0

            last_ids = [sample.ids[-1] for sample in running]
            hidden = cache.advance(rows, last_ids)
            rows = list(range(len(running)))

    def _sample_batch(self, prompt: Prompt, seeds: Sequence[int], settings: RolloutSettings) -> list[Trajectory]:
        """Prefill a prompt, decode one completion per seed, and return the completions in the order of the seeds."""
        cache = TransformersCache(self.backbone.transformers_forward, prompt)
        ended_samples = self.decode(cache, initial_seen_ids(prompt, settings), seeds, settings)
        trajectories = {ended.seed_index: ended.trajectory for ended in ended_samples}
        return [trajectories[index] for index in range(len(seeds))]


@dataclass(frozen=True, eq=False)
class _PausedEpisode:
    """An episode between two turns."""

    episode: Episode
    last_id: int  # the last token of its turn, which is not in the KV cache yet


class _EpisodeLoop:
    """The state of one call of `PlainEngine.play`. First turns are sampled in batches, and later turns one at a time.

    An episode is admitted only when the cache budget has room for its maximum length, so none is ever preempted. Its
    forward passes, and therefore their rounding, then do not depend on how long the tools take.
    """

    def __init__(self, engine: PlainEngine, settings: RolloutSettings) -> None:
        self._engine = engine
        self._settings = settings
        self._keeps_caches = engine.backbone.family.cache_resumes  # otherwise each turn prefills the whole history
        self._caches: dict[_PausedEpisode, TransformersCache] = {}
        self._resumable: SimpleQueue[_PausedEpisode] = SimpleQueue()  # paused episodes whose tools have returned
        self._num_active = 0  # episodes that have been admitted and have not ended
        self._reserved_tokens = 0  # for the caches of the active episodes

    def run(self, episodes: Sequence[Episode]) -> None:
        """Play all episodes to their ends, admitting new ones whenever none can resume and the cache has room."""
        waiting = deque(self._batches(episodes))
        while waiting or self._num_active:
            # An episode that can resume comes first, since only its end frees memory.
            if waiting and self._resumable.empty() and self._can_admit(waiting[0]):
                self._admit(waiting.popleft())
            else:
                self._resume(self._resumable.get())

    def _batches(self, episodes: Sequence[Episode]) -> Iterator[list[Episode]]:
        """Split the episodes into batches that share one prompt and fit the KV cache."""
        episodes_by_prompt: dict[Prompt, list[Episode]] = {}
        for episode in episodes:
            episodes_by_prompt.setdefault(episode.prompt, []).append(episode)
        for prompt, group in episodes_by_prompt.items():
            batch_size = self._engine.batch_size(prompt, self._settings)
            for start in range(0, len(group), batch_size):
                yield group[start : start + batch_size]

    def _tokens_to_reserve(self, episode: Episode) -> int:
        """Return the KV cache tokens that an episode can occupy between its turns: 0 if caches are not kept."""
        if not self._keeps_caches:
            return 0
        return len(episode.prompt) + self._settings.max_new_tokens

    def _can_admit(self, batch: Sequence[Episode]) -> bool:
        """Return whether a batch fits the cache budget beside the active episodes. With none active, it always does."""
        batch_tokens = sum(self._tokens_to_reserve(episode) for episode in batch)
        return not self._num_active or self._reserved_tokens + batch_tokens <= self._settings.cache_tokens

    def _admit(self, batch: Sequence[Episode]) -> None:
        """Reserve cache space for a batch of new episodes, prefill their prompt, and sample their first turns."""
        self._num_active += len(batch)
        self._reserved_tokens += sum(self._tokens_to_reserve(episode) for episode in batch)
        cache = TransformersCache(self._engine.backbone.transformers_forward, batch[0].prompt)
        self._sample_turns(batch, cache)

    def _resume(self, paused: _PausedEpisode) -> None:
        """Prefill a paused episode's observation and sample its next turn, or free its reservation if it has ended."""
        episode = paused.episode
        cache = self._caches.pop(paused, None)
        observation = episode.observe()
        if observation is None:
            self._num_active -= 1
            self._reserved_tokens -= self._tokens_to_reserve(episode)
            return

        if cache is not None and not observation.images:
            cache.extend([paused.last_id, *observation.ids.tolist()])
        else:
            # A transformers model accepts images only in its first forward pass, so the history is prefilled again.
            del cache  # so that the old and the new cache are not in memory together
            cache = TransformersCache(self._engine.backbone.transformers_forward, episode.prompt, episode.transcript)
        self._sample_turns([episode], cache)

    def _sample_turns(self, batch: Sequence[Episode], cache: TransformersCache) -> None:
        """Sample one turn for each episode from their shared `cache`, and start its tools as soon as its turn ends."""
        first_episode = batch[0]  # all episodes of a batch have the same history
        seeds = [episode.turn_seed for episode in batch]
        seen_ids = initial_seen_ids(first_episode.prompt, self._settings, first_episode.transcript.ids)
        turn_settings = self._settings.for_turn(first_episode.turn_cap)
        for ended in self._engine.decode(cache, seen_ids, seeds, turn_settings):
            paused = _PausedEpisode(batch[ended.seed_index], last_id=ended.trajectory.ids[-1])
            if self._keeps_caches:
                self._caches[paused] = cache if len(batch) == 1 else cache.copy_of(ended.row)
            tool_calls = paused.episode.end_turn(ended.trajectory)
            self._resume_when_done(paused, tool_calls)

    def _resume_when_done(self, paused: _PausedEpisode, tool_calls: Future[Any]) -> None:
        """Queue a paused episode for its next turn once its tool calls have returned."""
        tool_calls.add_done_callback(lambda _: self._resumable.put(paused))
