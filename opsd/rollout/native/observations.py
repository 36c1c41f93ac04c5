"""Reads the observations of several episodes in one pass, which attends to the cache's pages and adds to them."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from opsd.models import ContinuedRecurrence, GatheredAttention, PackedBackbone, plan_continuations
from opsd.rollout.native.kv_cache import KVCache
from opsd.rollout.native.recurrent_cache import RecurrentCache
from opsd.rollout.native.runner import MOST_ROWS
from opsd.rollout.requests import Request, SampleState
from opsd.rollout.transfer import send
from opsd.types import Prompt, Transcript


@dataclass(frozen=True)
class Unread:
    """What the cache lacks of an episode: its turn's last id, and the observation."""

    tokens: Transcript
    offset: int  # the first one's position, counted from the end of the prompt

    @classmethod
    def after(cls, turn: SampleState, observation: Prompt) -> Self:
        return cls(Transcript.of(turn.ids[-1:]).with_observation(observation), turn.next_offset)


@dataclass(frozen=True)
class ObservationReader:
    backbone: PackedBackbone
    kv_cache: KVCache
    recurrent: RecurrentCache
    token_budget: int

    def read(
        self, requests: Mapping[SampleState, Request], unread: Mapping[SampleState, Unread]
    ) -> Iterator[tuple[list[SampleState], Tensor]]:
        """Yield each pass's episodes, and the hidden state at the end of each one's observation.

        They must have begun their next turns, and have pages for all that precedes those.
        """
        for samples in self._passes(requests, unread):
            pieces = [unread[sample].tokens for sample in samples]
            positions = [
                piece.positions_after(requests[sample].prompt) + unread[sample].offset
                for sample, piece in zip(samples, pieces, strict=True)
            ]
            lengths = [len(piece) for piece in pieces]
            followers = Counter(requests[sample] for sample in samples)
            attention = _CachedAttention(self.backbone, self.kv_cache, samples, lengths, followers)
            recurrence = ContinuedRecurrence(lengths, [self.recurrent.set_aside[sample] for sample in samples])
            hidden = self.backbone.read_on(pieces, torch.cat(positions, -1), attention=attention, recurrence=recurrence)
            yield samples, hidden

    def _passes(
        self, requests: Mapping[SampleState, Request], unread: Mapping[SampleState, Unread]
    ) -> Iterator[list[SampleState]]:
        """Cut the episodes into passes within the budget. Those of one prompt lie together."""
        by_request: dict[Request, list[SampleState]] = {}
        for sample, request in requests.items():
            by_request.setdefault(request, []).append(sample)
        # A pass copies one layer's keys out of the cache, in up to three steps. A prefill holds those of all layers.
        # So with this many, a pass takes no more memory than a prefill of the whole budget.
        most_keys = self.token_budget * max(1, len(self.backbone.family.attention_layers) // 3)

        samples: list[SampleState] = []
        tokens = 0
        keys = 0
        for request, followers in by_request.items():
            keys += len(request.prompt)
            for sample in followers:
                tokens += len(unread[sample].tokens)
                keys += len(sample.earlier)
                if samples and (tokens > self.token_budget or keys > most_keys or len(samples) == MOST_ROWS):
                    yield samples
                    samples = []
                    tokens = len(unread[sample].tokens)
                    keys = len(request.prompt) + len(sample.earlier)
                samples.append(sample)
        if samples:
            yield samples


class _CachedAttention:
    """An `Attention` that stores a pass's keys and values in the cache, and attends to them and to those before them.

    A prompt's are taken out of the cache once, for all of its episodes.
    """

    def __init__(
        self,
        backbone: PackedBackbone,
        cache: KVCache,
        samples: Sequence[SampleState],
        fed: Sequence[int],
        followers: Mapping[Request, int],
    ) -> None:
        """Each sample is `fed` so many tokens. `followers` counts the samples of each request, in their order."""
        self._cache = cache
        self._layers = backbone.family.attention_layers
        self._last_layer = backbone.family.text_config.num_hidden_layers - 1
        own_keys = [len(sample.earlier) for sample in samples]
        own_slots = [cache.slots(sample, keys) for sample, keys in zip(samples, own_keys, strict=True)]
        prompt_slots = [cache.slots(request, len(request.prompt)) for request in followers]
        read_slots = np.concatenate(own_slots + prompt_slots)
        written_slots = np.concatenate([slots[-tokens:] for slots, tokens in zip(own_slots, fed, strict=True)])
        cache.clear_pages_begun_by(written_slots)
        self._read = self._pages_and_places(read_slots)
        self._written = self._pages_and_places(written_slots)

        prompts = [(len(request.prompt), count) for request, count in followers.items()]
        self._attentions = {}
        for is_last_layer in (False, True):
            plan = plan_continuations(fed, own_keys, prompts, is_last_layer)
            self._attentions[is_last_layer] = GatheredAttention(plan, sum(fed), len(read_slots), backbone.device)

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        gathered = []
        for held, states in zip(self._cache.by_slot(self._layers.index(layer)), (key, value), strict=True):
            held[self._written] = states[0].transpose(0, 1).to(held.dtype)
            # The kernels need each token's heads side by side, which indexing does not promise.
            gathered.append(held[self._read].to(states.dtype).contiguous().transpose(0, 1)[None])
        keys, values = gathered
        return self._attentions[layer == self._last_layer](query, [keys], [values], scale).transpose(1, 2)

    def _pages_and_places(self, slots: np.ndarray) -> tuple[Tensor, Tensor]:
        pages, places = send(np.stack(np.divmod(slots, self._cache.page_size)), self._cache.pool.device)
        return pages, places
