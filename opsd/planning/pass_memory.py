"""Bytes that come and go with one pass on one rank, if every prompt and every completion is the longest."""

import math
from collections.abc import Collection
from functools import cached_property
from typing import NamedTuple

import torch

from opsd.config import Config, RolloutSettings
from opsd.planning.breakdown import FLOAT, Parts
from opsd.planning.profile import Cost, Profile
from opsd.planning.workload import Workload
from opsd.rollout import MOST_ROWS

_LOSS_COPIES = 10  # of a chunk's logits, in the unfused divergence
_SAMPLER_COPIES = 3  # of a decoding step's


class Fullest(NamedTuple):
    """The micro-batch that takes most memory."""

    prompts: float
    tokens: float  # of completions
    has_others: bool  # in its update


class Passes:
    def __init__(self, workload: Workload, config: Config, ranks: int, device: torch.device) -> None:
        self._student = workload.student
        self._config = config
        self._ranks = ranks
        self._device = device
        self._reuses_prefill = workload.reuses_prefill(config)
        self._prompt = workload.longest_prompt
        self._slices = config.train.sequence_parallel_size
        self._group = workload.longest_group
        self.prompts = self.share(config.train.prompts_per_step)

    def share(self, prompts: int) -> int:
        """How many of them the busiest rank gets."""
        return math.ceil(prompts * self._slices / self._ranks)

    @cached_property
    def fullest(self) -> Fullest:
        train, rollout = self._config.train, self._config.rollout
        samples, length = rollout.samples_per_prompt, rollout.max_new_tokens
        groups = math.ceil(self.prompts / train.mini_batches)
        if not self._student.family.capabilities.packs_samples:
            return Fullest(1, length, groups * samples > 1)
        if count := train.gradient_accumulation_steps:
            own = math.ceil(groups / count)
            return Fullest(own, own * math.ceil(samples / max(1, count // groups)) * length, count > 1)
        # Shorter rows can fill the budget, even if a whole number of the longest does not.
        tokens = max(self._prompt + length, min(train.token_budget, groups * self._group))
        prompts = max(1, tokens / self._group)
        return Fullest(prompts, tokens - prompts * self._prompt, tokens < groups * self._group)

    def training(self, prompts: float, tokens: float) -> Cost:
        cost = self._student.cost(bool(self._config.train.activation_checkpointing))
        return cost.of(prompts / self._slices, tokens / self._slices)

    @cached_property
    def reused_prefill(self) -> float:
        """The activations of sampling's prefill, which wait for the first micro-batch."""
        train = self._config.train
        if not self._reuses_prefill:
            return 0
        count = train.gradient_accumulation_steps
        prompts = self.prompts * (count == 1) if count else min(self.prompts, train.token_budget // self._group)
        return self.training(prompts, 0).kept if prompts else 0

    def inference(self, model: Profile) -> float:
        prompts, tokens, _ = self.fullest
        if not model.family.capabilities.packs_samples:
            prompts, tokens = 1, self._config.rollout.max_new_tokens
        cost = model.cost().of(prompts / self._slices, tokens / self._slices)
        return max(cost.peak, model.tower.working)

    def loss(self, teachers: Collection[Profile]) -> float:
        student, sides, tokens = self._student, (self._student, *teachers), self.fullest.tokens
        logits = FLOAT * min(self._config.loss.chunk_size, tokens) * student.head / student.hidden
        gradients = 2 * tokens * student.hidden * student.itemsize + FLOAT * student.head * student.trains_head
        rounded = student.itemsize * student.head * student.trains_head * (student.itemsize < FLOAT)
        if self._device.type == "cuda":
            return gradients + max(_LOSS_COPIES * logits, rounded)
        # A CPU takes the element-wise work in small pieces, and multiplies in float32.
        heads = sum(FLOAT * each.head for each in sides if each.itemsize < FLOAT)
        return gradients + heads + max(len(sides) * logits, rounded)

    def decoding(self, model: Profile, settings: RolloutSettings, prompts: int, length: int) -> Parts:
        """Of so many prompts of that length."""
        new = settings.max_new_tokens
        if not model.family.capabilities.packs_samples:  # one prompt at a time, and a copy of it for each sample
            rows, read, size = min(MOST_ROWS, settings.samples_per_prompt), 1, model.itemsize
            wanted, uncopied = rows * (length + new), 0
        else:
            rows = min(MOST_ROWS, settings.samples_per_prompt * prompts)
            read = max(1, min(prompts, self._config.train.token_budget // max(1, length)))
            size = model.itemsize if self._device.type == "cuda" else FLOAT
            wanted = prompts * length + rows * (new + getattr(model.family, "recurrent_state_tokens", 0))
            uncopied = read * length * model.cached_elements * model.itemsize  # keys and values on their way to pages
        cached = max(length + new, min(wanted, settings.cache_tokens))
        prefill = model.cost().of(read * length / len(model.prompt) / self._slices, 0).peak + uncopied
        logits = _SAMPLER_COPIES * FLOAT * rows * model.head / model.hidden
        working = max(prefill, model.tower.working, logits)
        return {"cache": size * cached * model.cached_elements, "activations": working}
