"""The main loop of the native engine. It batches continuously: a waiting sample takes the row of one that has ended."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, partial

import numpy as np
import torch
from torch import Tensor

from opsd.batching import prefill_batches
from opsd.config import RolloutSettings
from opsd.models import PackedBackbone
from opsd.rollout.episode import Episode
from opsd.rollout.native.backends import build_runner
from opsd.rollout.native.episode_scheduler import EpisodeScheduler
from opsd.rollout.native.kv_cache import KVCache
from opsd.rollout.native.observations import ObservationPrefiller, UncachedTokens
from opsd.rollout.native.pending_calls import GRACE_SECONDS, PendingCalls
from opsd.rollout.native.runner import MAX_DECODE_BATCH_SIZE, ModelRunner
from opsd.rollout.native.scheduler import MAX_PLANNED_STEPS, Scheduler
from opsd.rollout.repetition import initial_seen_ids
from opsd.rollout.requests import Request, SampleState
from opsd.rollout.sampler import Sampler
from opsd.rollout.transfer import send
from opsd.types import Prefill, Prompt, Trajectory

# The device is idle while the host schedules a new batch, so decoding goes on until more than this fraction of the
# batch has ended.
_MAX_ENDED_FRACTION = 1 / 32


@dataclass(frozen=True)
class NativeEngine:
    """A `RolloutEngine` with continuous batching and a paged KV cache, for a model on the packed path.

    Attributes:
        backbone: The model without its LM head.
        sampler: The LM head and the sampling rules.
        prefill_tokens: The token budget of one prefill forward pass.
        cuda_graphs: Whether to decode under CUDA graphs where that is possible.
        burst: The number of decode steps between two copies of the tokens to the host. A sample that ends within a
            burst is decoded to the end of it, and its extra tokens are dropped.
        headroom: The number of tokens by which every sample must be able to grow for another to be admitted.
        grace: The seconds for which tool calls may delay a rollout's other work, on top of a fraction of its running
            time, or None for no limit. See `PendingCalls`.
    """

    backbone: PackedBackbone
    sampler: Sampler
    prefill_tokens: int
    cuda_graphs: bool = False
    burst: int = 1
    headroom: int = 256
    grace: float | None = GRACE_SECONDS

    @cached_property
    def runner(self) -> ModelRunner:
        """The runner of the decode steps. It is built at first use, since most teachers never sample."""
        return build_runner(self.backbone, self.cuda_graphs)

    @torch.no_grad()
    def sample(
        self,
        prompts: Sequence[Prompt],
        seeds: Sequence[Sequence[int]],
        settings: RolloutSettings,
        prefill: Prefill | None = None,
    ) -> list[tuple[Trajectory, ...]]:
        """Sample a group of completions for each prompt, one per seed, by continuous batching.

        Prompts that are in `prefill` start from its keys and values. The KV cache exists only during this call.
        """
        if not prompts:
            return []
        max_new_tokens = settings.max_new_tokens
        groups = []
        for prompt, group_seeds in zip(prompts, seeds, strict=True):
            seen_ids = initial_seen_ids(prompt, settings)
            groups.append([SampleState(seed, cap=max_new_tokens, seen_ids=seen_ids) for seed in group_seeds])

        # The ranks of a sequence group prefill together, so none may preempt a sample and prefill it again alone.
        can_preempt = self.backbone.sequence_group.size == 1
        headroom = max(self.headroom, self.burst) if can_preempt else max_new_tokens
        num_samples = sum(len(group) for group in groups)
        num_pages, max_rows = self._cache_size(prompts, num_samples, settings)

        with self.runner.caches(num_pages, max_rows) as (kv_cache, recurrent):
            requests = self._make_requests(prompts, groups, prefill)
            scheduler = Scheduler(requests, kv_cache, recurrent, max_new_tokens, headroom)
            while scheduler.has_work:
                self._admit_requests(scheduler, kv_cache, settings)
                if scheduler.running:
                    self._decode(scheduler, settings, MAX_PLANNED_STEPS)
                    scheduler.retire_ended()

        trajectories = []
        for group in groups:
            trajectories.append(tuple(self.sampler.trajectory(sample, settings) for sample in group))
        return trajectories

    @torch.no_grad()
    def play(self, episodes: Sequence[Episode], settings: RolloutSettings, prefill: Prefill | None = None) -> None:
        """Sample the turns of every episode until it ends, by continuous batching.

        An episode whose turn has ended pauses while its tools run, and keeps its KV cache pages. Each round of the loop
        resumes the episodes whose tools have returned, admits waiting ones, and decodes a few steps.
        """
        if not episodes:
            return
        assert self.backbone.sequence_group.size == 1, "a sequence group's ranks would have to pause alike"
        episode_of: dict[SampleState, Episode] = {}
        for episode in episodes:
            seen_ids = initial_seen_ids(episode.prompt, settings)
            episode_of[SampleState(episode.turn_seed, cap=episode.turn_cap, seen_ids=seen_ids)] = episode
        prompts = [episode.prompt for episode in episodes]
        requests = self._make_requests(prompts, [[sample] for sample in episode_of], prefill)
        num_pages, max_rows = self._cache_size(list(set(prompts)), len(episodes), settings, can_pause=True)

        with self.runner.caches(num_pages, max_rows) as (kv_cache, recurrent):
            headroom = max(self.headroom, self.burst)
            scheduler = EpisodeScheduler(requests, kv_cache, recurrent, settings.max_new_tokens, headroom)
            prefiller = ObservationPrefiller(self.backbone, kv_cache, recurrent, self.prefill_tokens)
            pending_calls = PendingCalls(self.grace)

            def end_turns(samples: Sequence[SampleState]) -> None:
                """Pass each finished turn to its episode, which starts its tool calls."""
                for sample in samples:
                    turn = self.sampler.trajectory(sample, settings)
                    pending_calls.add(sample, episode_of[sample].end_turn(turn))

            while scheduler.has_work or pending_calls:
                resumable = {}
                is_join_due = not pending_calls.steps_to_join or not scheduler.running
                if pending_calls and is_join_due:
                    joined = pending_calls.join(is_idle=not scheduler.has_work)
                    resumable = {sample: episode_of[sample] for sample in joined}
                    end_turns(self._resume_episodes(resumable, scheduler, prefiller, settings))

                self._admit_requests(scheduler, kv_cache, settings)
                # Episodes whose tools are slow must not keep the waiting ones out of a small cache.
                while scheduler.has_work and not scheduler.running and not resumable:
                    scheduler.preempt_newest()
                    self._admit_requests(scheduler, kv_cache, settings)
                end_turns(scheduler.pause_ended())  # a turn can end with its first token, which the prefill draws

                if scheduler.running:
                    # Keys past a turn's end are overwritten later, but an update of a recurrent state cannot be undone.
                    has_recurrent_states = bool(recurrent.tensors)
                    steps = self._decode(
                        scheduler, settings, pending_calls.steps_to_join, stop_at_first_end=has_recurrent_states
                    )
                    pending_calls.count_steps(steps)
                    end_turns(scheduler.pause_ended())

    def _cache_size(
        self, prompts: Sequence[Prompt], num_samples: int, settings: RolloutSettings, can_pause: bool = False
    ) -> tuple[int, int]:
        """Return the number of KV cache pages to allocate for a rollout, and its maximum batch size.

        The cache is no larger than `rollout.max_cache_tokens` or than the whole rollout needs, but always large enough
        for the longest prompt with one sample. `can_pause` is true for episodes, which keep their cache between turns.
        """
        page_size = self.runner.attention.page_size
        # Recurrent states count as the number of cached tokens that take as much memory. They may use half the budget.
        state_tokens = self.backbone.family.recurrent_state_tokens
        if can_pause:
            state_tokens *= 2  # a paused episode has a second copy of its states
        rows_in_budget = settings.cache_tokens // max(1, 2 * state_tokens)
        max_rows = max(1, min(num_samples, MAX_DECODE_BATCH_SIZE, rows_in_budget))

        # A paused episode keeps its pages without a row. With recurrent states, only `max_rows` are admitted at once.
        samples_with_pages = num_samples if can_pause and not state_tokens else max_rows
        prompt_pages = [math.ceil(len(prompt) / page_size) for prompt in prompts]
        sample_pages = math.ceil(settings.max_new_tokens / page_size)
        pages_for_all = sum(prompt_pages) + samples_with_pages * sample_pages
        # A preempted sample returns as a longer prompt, which can take one more page.
        pages_for_one = max(prompt_pages) + sample_pages + 1
        pages_in_budget = (settings.cache_tokens - max_rows * state_tokens) // page_size
        num_pages = max(pages_for_one, min(pages_for_all, pages_in_budget))
        return num_pages, max_rows

    def _make_requests(
        self, prompts: Sequence[Prompt], groups: Sequence[list[SampleState]], prefill: Prefill | None
    ) -> Iterator[Request]:
        """Yield one request per distinct prompt, ordered so that prompts which share a prefill are adjacent.

        The prompts of the existing `prefill` come first. The others are batched within the token budget, and a batch's
        forward pass runs lazily, when its first request is admitted.
        """
        samples_by_prompt: dict[Prompt, list[SampleState]] = {}
        for prompt, group in zip(prompts, groups, strict=True):
            samples_by_prompt.setdefault(prompt, []).extend(group)

        if prefill:

            def existing_prefill() -> Prefill:
                return prefill

            for prompt in prefill.prompts:
                if prompt in samples_by_prompt:
                    yield Request(prompt, samples_by_prompt.pop(prompt), existing_prefill)

        for batch in prefill_batches(list(samples_by_prompt), self.prefill_tokens):
            shared_prefill = cache(partial(self.backbone.prefill, batch))
            for prompt in batch:
                yield Request(prompt, samples_by_prompt[prompt], shared_prefill)

    def _admit_requests(self, scheduler: Scheduler, kv_cache: KVCache, settings: RolloutSettings) -> None:
        """Prefill waiting prompts and admit their samples to the batch, until the scheduler has no room for more."""
        while requests := scheduler.schedule_prefill():
            self._prefill(requests, scheduler, kv_cache, settings)

    def _prefill(
        self, requests: Sequence[Request], scheduler: Scheduler, kv_cache: KVCache, settings: RolloutSettings
    ) -> None:
        """Prefill requests that share one forward pass, cache their prompts, and draw each sample's first token.

        The samples are then handed back to the scheduler, to wait for a row in the batch.
        """
        shared_prefill = requests[0].shared_prefill
        if shared_prefill is None:
            prefill = self.backbone.prefill([request.prompt for request in requests])
        else:
            prefill = shared_prefill()
        # The forward pass may also have prompts that are admitted at another time.
        index_of = {prompt: index for index, prompt in enumerate(prefill.prompts)}
        prompt_indices = [index_of[request.prompt] for request in requests]
        token_indices = [prefill.rows[index] for index in prompt_indices]
        self._cache_prompts(requests, token_indices, prefill, kv_cache)

        samples: list[SampleState] = []
        for request in requests:
            samples += request.samples
        prompt_index_by_sample = np.repeat(prompt_indices, [len(request.samples) for request in requests])
        for start in range(0, len(samples), MAX_DECODE_BATCH_SIZE):
            batch = slice(start, start + MAX_DECODE_BATCH_SIZE)
            batch_indices = send(prompt_index_by_sample[batch], prefill.hidden.device)
            hidden = prefill.hidden.index_select(0, batch_indices)  # [samples, hidden]
            self._draw_first_tokens(samples[batch], hidden, settings)

        for request, index in zip(requests, prompt_indices, strict=True):
            request.shared_prefill = None  # so that the prefill's memory is freed with its last request
            prompt_length = len(request.prompt)
            final_states = {layer: states[index][prompt_length] for layer, states in prefill.recurrent.items()}
            scheduler.add_prefilled(request, final_states)

    def _cache_prompts(
        self, requests: Sequence[Request], token_indices: Sequence[np.ndarray], prefill: Prefill, kv_cache: KVCache
    ) -> None:
        """Copy the keys and values of the requests' prompts from a prefill into KV cache pages.

        `token_indices` has, for each request, the places of its prompt's tokens in the prefill's packed sequence.
        """
        layers = [(keys[0], values[0]) for keys, values in prefill.states.values()]  # each [heads, tokens, dim]
        group = self.backbone.sequence_group
        if group.size == 1:
            kv_cache.add_prompts(requests, token_indices, layers)
            return

        # Under sequence parallelism each rank has prefilled only some heads, and gathers the others. Ranks may admit
        # the prompts of one prefill at different times, so each prompt is gathered by itself.
        key_heads = self.backbone.family.key_heads

        def gather_heads(index: Tensor) -> Iterator[list[Tensor]]:
            """Yield one layer at a time, so that all layers are never in memory together."""
            for layer in layers:
                yield [group.with_all_heads(states[:, index], key_heads) for states in layer]

        for request, prompt_token_indices in zip(requests, token_indices, strict=True):
            index = send(prompt_token_indices, self.backbone.device)
            kv_cache.add_prompts([request], [np.arange(len(prompt_token_indices))], gather_heads(index))

    def _resume_episodes(
        self,
        resumable: Mapping[SampleState, Episode],
        scheduler: EpisodeScheduler,
        prefiller: ObservationPrefiller,
        settings: RolloutSettings,
    ) -> list[SampleState]:
        """Start the next turn of episodes whose tools have returned: prefill the observation, and draw the first token.

        An episode without an observation has ended, and is removed from the scheduler.

        Returns:
            The episodes whose new turn already ended with that first token. The others are queued for the batch.
        """
        uncached = {}
        for sample, episode in resumable.items():
            observation = episode.observe()
            if observation is None:
                scheduler.finish(sample)
                continue
            uncached[sample] = UncachedTokens.after_turn(sample, observation)
            sample.begin_turn(observation, episode.turn_seed, episode.turn_cap)

        # Preempted episodes are left out here. Their whole history is prefilled when they are admitted again.
        still_cached = scheduler.reserve_observation_pages(list(uncached))
        for samples, hidden in prefiller.prefill(still_cached, uncached):
            self._draw_first_tokens(samples, hidden, settings)
        scheduler.resume([sample for sample in still_cached if not sample.has_ended])
        return [sample for sample in still_cached if sample.has_ended]

    def _draw_first_tokens(self, samples: Sequence[SampleState], hidden: Tensor, settings: RolloutSettings) -> None:
        """Draw one token for each sample from the [samples, hidden] last states of a prefill, and append it."""
        plan = self.sampler.plan(samples, 1, settings)
        tokens = self.sampler.choose(hidden, plan, 0)  # [samples]
        self.sampler.record(samples, [tokens], settings)

    @torch.inference_mode()  # saves autograd bookkeeping in each of a step's many small operations
    def _decode(
        self, scheduler: Scheduler, settings: RolloutSettings, max_steps: int, stop_at_first_end: bool = False
    ) -> int:
        """Decode the running samples for up to `max_steps` steps, and return the number of steps that ran.

        The steps run in bursts, and the tokens are copied to the host only after each burst. Decoding stops early once
        enough samples have ended to be worth scheduling a new batch. With `stop_at_first_end` it checks after every
        step, so that no sample is ever run past its end.
        """
        burst = 1 if stop_at_first_end else self.burst
        layout, positions = scheduler.schedule_decode(burst, max_steps)
        self.runner.load(layout, positions)
        running = scheduler.running
        max_ended = 0 if stop_at_first_end else len(running) * _MAX_ENDED_FRACTION
        num_steps = len(layout.slots)
        plan = self.sampler.plan(running, num_steps, settings)

        input_ids = send([sample.ids[-1] for sample in running], self.backbone.device)  # [rows]
        for first_step in range(0, num_steps, burst):
            burst_tokens = []
            for step in range(first_step, min(first_step + burst, num_steps)):
                tokens = self.sampler.choose(self.runner.step(input_ids, step), plan, step)  # [rows]
                burst_tokens.append(tokens)
                input_ids = tokens.clamp(min=0)  # `NOT_FINITE` is negative, and makes `record` raise below
            self.sampler.record(running, burst_tokens, settings)
            if sum(sample.has_ended for sample in running) > max_ended:
                return first_step + len(burst_tokens)
        return num_steps
