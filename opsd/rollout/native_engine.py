"""Samples completions, reading each prompt once however many follow it. No generation config applies."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from opsd.batching import prefill_batches
from opsd.config import Config, RolloutSettings
from opsd.errors import UserError
from opsd.models import PackedBackbone, times_transposed
from opsd.rollout.decoding import CudaGraphs, DecodeStep
from opsd.rollout.kv_cache import KVCache
from opsd.rollout.sampling import draw_tokens, truncate
from opsd.rollout.vocabulary import Vocabulary
from opsd.types import Completion, Prefill, Prompt

_NOT_FINITE = -1  # stands in for the token of a row whose logits are broken


@dataclass(frozen=True)
class NativeEngine:
    backbone: PackedBackbone
    head: Tensor  # [vocabulary, hidden]; may be on another device than the backbone
    vocabulary: Vocabulary
    prefill_tokens: int
    graphs: CudaGraphs = field(default_factory=CudaGraphs)

    @classmethod
    def build(cls, backbone: PackedBackbone, head: Tensor, vocabulary: Vocabulary, config: Config) -> "NativeEngine":
        graphs = CudaGraphs.for_backbone(backbone, config.rollout.cuda_graphs)
        return cls(backbone, head, vocabulary, config.train.token_budget, graphs)

    @torch.no_grad()
    def sample(
        self,
        prompts: Sequence[Prompt],
        seeds: Sequence[Sequence[int]],
        settings: RolloutSettings,
        prefill: Prefill | None = None,
    ) -> list[tuple[Completion, ...]]:
        """`seeds` has, for each prompt, one seed for each of its samples. Prompts in `prefill` are not read again."""
        results: dict[int, tuple[Completion, ...]] = {}
        for batch in _cache_batches([len(prompt) for prompt in prompts], settings):
            generators = [np.random.default_rng(seed) for index in batch for seed in seeds[index]]
            completions = self._sample_batch([prompts[index] for index in batch], generators, settings, prefill)
            for row, index in enumerate(batch):
                first = row * settings.samples_per_prompt
                results[index] = tuple(completions[first : first + settings.samples_per_prompt])
        return [results[index] for index in range(len(prompts))]

    def _sample_batch(
        self,
        prompts: Sequence[Prompt],
        generators: Sequence[np.random.Generator],
        settings: RolloutSettings,
        prefill: Prefill | None,
    ) -> list[Completion]:
        samples, steps, backbone = settings.samples_per_prompt, settings.max_new_tokens - 1, self.backbone
        cache = KVCache([len(prompt) for prompt in prompts], samples, steps, backbone.device, backbone.dtype)
        hidden = self._prefill(prompts, cache, prefill).repeat_interleave(samples, dim=0)
        positions = torch.tensor([prompt.next_position for prompt in prompts]).repeat_interleave(samples)
        biases = {may_stop: self.vocabulary.bias(may_stop, self.head.device) for may_stop in (False, True)}

        completions: list[list[int]] = [[] for _ in generators]
        running, decode = list(range(len(generators))), None
        for step in range(settings.max_new_tokens):
            bias = biases[step >= settings.min_new_tokens]
            chosen = self._choose(hidden, bias, [generators[row] for row in running], settings).tolist()
            if _NOT_FINITE in chosen:
                raise UserError("A model's logits are not finite. Check its weights, or lower train.learning_rate.")
            for row, token in zip(running, chosen, strict=True):
                completions[row].append(token)
            running = [row for row in running if not self._has_ended(completions[row], settings)]
            if not running:
                break
            if decode is None or not decode.suits(len(running)):
                decode = DecodeStep(backbone, cache, running, positions, self.graphs, steps - step)
            hidden = decode([completions[row][-1] for row in decode.rows], step)
            if len(running) < len(decode.rows):
                hidden = hidden[np.searchsorted(decode.rows, running).tolist()]
        return [tuple(completion) for completion in completions]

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
        return {index: prefill.hidden[number] for index, number in found.items()}

    def _choose(
        self, hidden: Tensor, bias: Tensor, generators: Sequence[np.random.Generator], settings: RolloutSettings
    ) -> Tensor:
        logits = times_transposed(hidden.to(self.head.device), self.head[: self.vocabulary.width]).float() + bias
        best, tokens = logits.max(-1)
        if settings.temperature:
            scaled = (logits - best[:, None]) / settings.temperature
            tokens = draw_tokens(truncate(scaled, settings.top_k, settings.top_p), generators)
        return tokens.where(best.isfinite(), _NOT_FINITE)

    def _has_ended(self, completion: Sequence[int], settings: RolloutSettings) -> bool:
        if completion[-1] in self.vocabulary.stop_ids or len(completion) == settings.max_new_tokens:
            return True
        may_stop = bool(settings.stop) and len(completion) >= settings.min_new_tokens
        return may_stop and self._has_just_said(completion, settings.stop)

    def _has_just_said(self, completion: Sequence[int], stops: Sequence[str]) -> bool:
        """A token has at least one byte, so only the last few need decoding. One extra keeps a leading space."""
        recent = completion[-1 - max(len(stop.encode()) for stop in stops) :]
        now, before = (self.backbone.family.tokenizer.decode(ids) for ids in (recent, recent[:-1]))
        return any(now.count(stop) > before.count(stop) for stop in stops)


def _cache_batches(lengths: Sequence[int], settings: RolloutSettings) -> Iterator[list[int]]:
    """Prompts of like length, as many at a time as the cache may hold, and at least one."""
    waiting = sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True)
    while waiting:
        slots = lengths[waiting[0]] + settings.samples_per_prompt * settings.max_new_tokens
        count = max(1, settings.max_cache_tokens // slots)
        yield waiting[:count]
        waiting = waiting[count:]
