"""Samples on the packed path, by continuous batching: a waiting sample takes the place of one that has ended."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, partial

import numpy as np
import torch
from torch import Tensor

from opsd.batching import prefill_batches
from opsd.config import RolloutSettings
from opsd.models import PackedBackbone
from opsd.rollout.native.backends import build_runner
from opsd.rollout.native.kv_cache import KVCache
from opsd.rollout.native.runner import MOST_ROWS, ModelRunner
from opsd.rollout.native.scheduler import Scheduler
from opsd.rollout.requests import Request, SampleState
from opsd.rollout.sampler import Sampler
from opsd.rollout.transfer import send
from opsd.types import Prefill, Prompt, Trajectory


@dataclass(frozen=True)
class NativeEngine:
    backbone: PackedBackbone
    sampler: Sampler
    prefill_tokens: int
    cuda_graphs: bool = False
    burst: int = 1  # steps between two looks at the tokens. A sample that has ended is fed until the next.
    headroom: int = 256  # see `Scheduler`

    @cached_property
    def runner(self) -> ModelRunner:
        """Made at first use, since most teachers never sample."""
        return build_runner(self.backbone, self.cuda_graphs)

    @torch.no_grad()
    def sample(
        self,
        prompts: Sequence[Prompt],
        seeds: Sequence[Sequence[int]],
        settings: RolloutSettings,
        prefill: Prefill | None = None,
    ) -> list[tuple[Trajectory, ...]]:
        groups = [[SampleState(np.random.default_rng(seed)) for seed in own] for own in seeds]
        if not prompts:
            return []
        cap = settings.max_new_tokens
        # A sequence group reads prompts together, so none may be read again for what one rank has sampled.
        headroom = max(self.headroom, self.burst) if self.backbone.sequence_group.size == 1 else cap
        with self.runner.caches(*self._room(prompts, sum(map(len, groups)), settings)) as (kv_cache, recurrent):
            scheduler = Scheduler(self._requests(prompts, groups, prefill), kv_cache, recurrent, cap, headroom)
            while scheduler.has_work:
                while request := scheduler.next_request():
                    self._start(request, scheduler, kv_cache, settings)
                if scheduler.rows:
                    self._decode(scheduler, settings)
                    scheduler.retire_ended()
        return [tuple(self.sampler.trajectory(sample, settings) for sample in group) for group in groups]

    def _room(self, prompts: Sequence[Prompt], samples: int, settings: RolloutSettings) -> tuple[int, int]:
        """Pages and rows: no more than the budget or the work, and enough for the longest prompt with one sample."""
        size, state = self.runner.attention.page_size, self.backbone.family.recurrent_state_tokens
        rows = max(1, min(samples, MOST_ROWS, settings.cache_tokens // max(1, 2 * state)))
        *of_prompts, of_sample = (-(-tokens // size) for tokens in (*map(len, prompts), settings.max_new_tokens))
        most, least = sum(of_prompts) + rows * of_sample, max(of_prompts) + of_sample + 1  # if preempted
        return max(least, min(most, (settings.cache_tokens - rows * state) // size)), rows

    def _requests(
        self, prompts: Sequence[Prompt], groups: Sequence[list[SampleState]], prefill: Prefill | None
    ) -> Iterator[Request]:
        """In the order of the passes that read them. A pass runs when its first prompt is due."""
        following: dict[Prompt, list[SampleState]] = {}
        for prompt, group in zip(prompts, groups, strict=True):
            following.setdefault(prompt, []).extend(group)
        if prefill:
            known = [prompt for prompt in dict.fromkeys(prefill.prompts) if prompt in following]
            yield from [Request(prompt, following.pop(prompt), lambda: prefill) for prompt in known]
        for batch in prefill_batches(list(following), self.prefill_tokens):
            read = cache(partial(self.backbone.prefill, batch))
            yield from (Request(prompt, following[prompt], read) for prompt in batch)

    def _start(self, request: Request, scheduler: Scheduler, kv_cache: KVCache, settings: RolloutSettings) -> None:
        """Caches the prompt, and draws each sample's next token from its last position."""
        prefill, request.read = request.read() if request.read else self.backbone.prefill([request.prompt]), None
        number, group, heads = (
            prefill.prompts.index(request.prompt),
            self.backbone.sequence_group,
            self.backbone.family.key_heads,
        )
        rows = send(prefill.rows[number], self.backbone.device)
        layers = [[group.with_all_heads(part[0][:, rows], heads) for part in pair] for pair in prefill.states.values()]
        kv_cache.add_prompt(request, layers)
        for start in range(0, len(request.samples), MOST_ROWS):
            samples = request.samples[start : start + MOST_ROWS]
            self.sampler.record(
                samples, [self.sampler.choose(prefill.hidden[number, None], samples, settings)], settings
            )
        ends = {layer: states[number][len(request.prompt)] for layer, states in prefill.recurrent.items()}
        scheduler.start(request, ends)

    @torch.inference_mode()  # spares each of a step's many small operations some bookkeeping
    def _decode(self, scheduler: Scheduler, settings: RolloutSettings) -> None:
        """Until a sample has ended, or the plan has."""
        layout, positions = scheduler.plan(self.burst)
        self.runner.load(layout, positions)
        samples, steps, unread = scheduler.rows, len(layout.slots), list[Tensor]()
        ids = send([sample.ids[-1] for sample in samples], self.backbone.device)
        for step in range(steps):
            unread.append(self.sampler.choose(self.runner.step(ids, step), samples, settings, ahead=len(unread)))
            ids = unread[-1].clamp(min=0)  # a row whose logits are broken is reported when it is read
            if len(unread) == self.burst or step == steps - 1:
                self.sampler.record(samples, unread, settings)
                if any(sample.has_ended for sample in samples):
                    return
                unread = []
