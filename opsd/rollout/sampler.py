"""Samples completions, reading each prompt once however many follow it. No generation config applies."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from opsd.batching.packing import pack
from opsd.batching.plan import fill
from opsd.config.schema import RolloutSettings
from opsd.errors import UserError
from opsd.models.network import Network
from opsd.rollout.kv_cache import GroupCache
from opsd.rollout.token_choice import Vocabulary, draw_tokens, truncate
from opsd.types import Completion, Prompt

_NOT_FINITE = -1  # stands in for the token of a row whose logits are broken


@dataclass(frozen=True)
class Sampler:
    network: Network
    head: Tensor  # [vocabulary, hidden]; may be on another device than the network
    vocabulary: Vocabulary
    prefill_tokens: int

    @torch.no_grad()
    def sample(
        self, prompts: Sequence[Prompt], seeds: Sequence[Sequence[int]], settings: RolloutSettings
    ) -> list[tuple[Completion, ...]]:
        """`seeds` has, for each prompt, one seed for each of its samples."""
        results: dict[int, tuple[Completion, ...]] = {}
        for batch in _cache_batches([len(prompt) for prompt in prompts], settings):
            generators = [np.random.default_rng(seed) for index in batch for seed in seeds[index]]
            completions = self._sample_batch([prompts[index] for index in batch], generators, settings)
            for row, index in enumerate(batch):
                first = row * settings.samples_per_prompt
                results[index] = tuple(completions[first : first + settings.samples_per_prompt])
        return [results[index] for index in range(len(prompts))]

    def _sample_batch(
        self, prompts: Sequence[Prompt], generators: Sequence[np.random.Generator], settings: RolloutSettings
    ) -> list[Completion]:
        samples, device = settings.samples_per_prompt, self.network.device
        lengths = [len(prompt) for prompt in prompts]
        cache = GroupCache(lengths, samples, settings.max_new_tokens - 1, device, self.network.dtype)
        hidden = self._prefill(prompts, cache).repeat_interleave(samples, dim=0)
        positions = torch.tensor([prompt.next_position for prompt in prompts]).to(device)[:, None].expand(-1, samples)
        biases = {may_stop: self.vocabulary.bias(may_stop, self.head.device) for may_stop in (False, True)}

        completions: list[list[int]] = [[] for _ in generators]
        running = list(range(len(generators)))
        for step in range(settings.max_new_tokens):
            tokens = self._choose(hidden, biases[step >= settings.min_new_tokens], generators, settings)
            chosen = tokens.tolist()
            if _NOT_FINITE in chosen:
                raise UserError("A model's logits are not finite. Check its weights, or lower train.learning_rate.")
            for row in running:
                completions[row].append(chosen[row])
            running = [row for row in running if chosen[row] not in self.vocabulary.stop_ids]
            if settings.stop and step + 1 >= settings.min_new_tokens:
                running = [row for row in running if not self._has_just_said(completions[row], settings.stop)]
            if not running or step + 1 == settings.max_new_tokens:
                break
            ids = tokens.to(device).view(len(prompts), samples)
            hidden = self.network.advance(ids, positions + step, cache.step_attention(step)).flatten(0, 1)
        return [tuple(completion) for completion in completions]

    def _prefill(self, prompts: Sequence[Prompt], cache: GroupCache) -> Tensor:
        """The hidden state at the end of each prompt."""
        states: dict[int, Tensor] = {}
        for indices in fill(range(len(prompts)), lambda index: len(prompts[index]), self.prefill_tokens):
            row = pack([(prompts[index], ()) for index in indices])
            states.update(zip(indices, self.network(row=row, attention=cache.prefill_attention(indices)), strict=True))
        return torch.stack([states[index] for index in range(len(prompts))])

    def _choose(
        self, hidden: Tensor, bias: Tensor, generators: Sequence[np.random.Generator], settings: RolloutSettings
    ) -> Tensor:
        logits = (hidden.to(self.head.device) @ self.head[: self.vocabulary.width].T).float() + bias
        best, tokens = logits.max(-1)
        if settings.temperature:
            scaled = (logits - best[:, None]) / settings.temperature
            tokens = draw_tokens(truncate(scaled, settings.top_k, settings.top_p), generators)
        return tokens.where(best.isfinite(), _NOT_FINITE)

    def _has_just_said(self, completion: Sequence[int], stops: Sequence[str]) -> bool:
        """A token holds at least a byte, so only the last few need decoding. One more keeps a leading space."""
        recent = completion[-1 - max(len(stop.encode()) for stop in stops) :]
        now, before = (self.network.family.tokenizer.decode(ids) for ids in (recent, recent[:-1]))
        return any(now.count(stop) > before.count(stop) for stop in stops)


def _cache_batches(lengths: Sequence[int], settings: RolloutSettings) -> Iterator[list[int]]:
    """Prompts of like length, as many at a time as the cache may hold, and at least one."""
    waiting = sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True)
    while waiting:
        slots = lengths[waiting[0]] + settings.samples_per_prompt * settings.max_new_tokens
        count = max(1, settings.max_cache_tokens // slots)
        yield waiting[:count]
        waiting = waiting[count:]
