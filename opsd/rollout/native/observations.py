"""The prefill of several episodes' observations in one forward pass, which attends to and extends the KV cache."""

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
from opsd.rollout.native.runner import MAX_DECODE_BATCH_SIZE
from opsd.rollout.requests import Request, SampleState
from opsd.rollout.transfer import send
from opsd.types import Prompt, Transcript


@dataclass(frozen=True)
class UncachedTokens:
    """The tokens of an episode that are not in the KV cache yet: the last token of its turn, and the observation."""

    tokens: Transcript
    offset: int  # the position of the first of them, counted from the end of the prompt

    @classmethod
    def after_turn(cls, turn: SampleState, observation: Prompt) -> Self:
        """Return the tokens to prefill between a finished turn and the next: its last token, and then `observation`."""
        tokens = Transcript.of(turn.ids[-1:]).with_observation(observation)
        return cls(tokens, turn.next_offset)


@dataclass(frozen=True)
class ObservationPrefiller:
    """The runner of the forward passes that append observations to the cached histories of paused episodes."""

    backbone: PackedBackbone
    kv_cache: KVCache
    recurrent: RecurrentCache
    token_budget: int  # the maximum number of new tokens in a forward pass of several episodes

    def prefill(
        self, requests: Mapping[SampleState, Request], uncached: Mapping[SampleState, UncachedTokens]
    ) -> Iterator[tuple[list[SampleState], Tensor]]:
        """Run the model on the episodes' observations in batches, and add their keys and values to the cache.

        Args:
            requests: The episodes to prefill, each with its request. They must have begun their next turns, and have
                pages for their whole history.
            uncached: Each episode's new tokens.

        Yields:
            Each batch's episodes, and the [episodes, hidden] hidden states at the ends of their observations.
        """
        for samples in self._batches(requests, uncached):
            new_tokens = [uncached[sample].tokens for sample in samples]
            positions = [
                tokens.positions_after(requests[sample].prompt) + uncached[sample].offset
                for sample, tokens in zip(samples, new_tokens, strict=True)
            ]
            lengths = [len(tokens) for tokens in new_tokens]
            samples_per_request = Counter(requests[sample] for sample in samples)
            attention = _CachedAttention(self.backbone, self.kv_cache, samples, lengths, samples_per_request)
            recurrence = ContinuedRecurrence(lengths, [self.recurrent.paused_states[sample] for sample in samples])
            hidden = self.backbone.extend_sequences(
                new_tokens, torch.cat(positions, -1), attention=attention, recurrence=recurrence
            )
            yield samples, hidden

    def _batches(
        self, requests: Mapping[SampleState, Request], uncached: Mapping[SampleState, UncachedTokens]
    ) -> Iterator[list[SampleState]]:
        """Split the episodes into batches for one forward pass each, keeping those of one prompt adjacent.

        A batch is limited in its new tokens, in the cached keys that it attends to, and in its number of episodes.
        """
        samples_by_request: dict[Request, list[SampleState]] = {}
        for sample, request in requests.items():
            samples_by_request.setdefault(request, []).append(sample)
        # This forward pass copies one layer's keys out of the cache, in up to three copies, whereas a prompt's prefill
        # keeps those of all layers. So within this limit it takes no more memory than a prefill of the whole budget.
        max_keys = self.token_budget * max(1, len(self.backbone.family.attention_layers) // 3)

        batch: list[SampleState] = []
        num_tokens = 0
        num_keys = 0
        for request, samples in samples_by_request.items():
            num_keys += len(request.prompt)
            for sample in samples:
                num_tokens += len(uncached[sample].tokens)
                num_keys += len(sample.history)
                is_full = num_tokens > self.token_budget or num_keys > max_keys or len(batch) == MAX_DECODE_BATCH_SIZE
                if batch and is_full:
                    yield batch
                    batch = []
                    num_tokens = len(uncached[sample].tokens)
                    num_keys = len(request.prompt) + len(sample.history)
                batch.append(sample)
        if batch:
            yield batch


class _CachedAttention:
    """The `Attention` of an observation prefill, which extends the KV cache and attends to each episode's history.

    A prompt's keys and values are gathered from the cache once, for all of its episodes.
    """

    def __init__(
        self,
        backbone: PackedBackbone,
        cache: KVCache,
        samples: Sequence[SampleState],
        new_lengths: Sequence[int],
        samples_per_request: Mapping[Request, int],
    ) -> None:
        """Work out which cache slots the forward pass writes and attends to, and plan its attention.

        Args:
            backbone: The model.
            cache: The KV cache, in which every sample has pages for its whole history.
            samples: The episodes of the forward pass, with those of one request adjacent.
            new_lengths: For each episode, how many tokens at the end of its history are new.
            samples_per_request: The number of episodes of each request, in the order of `samples`.
        """
        self._cache = cache
        self._attention_layers = backbone.family.attention_layers
        self._last_layer = backbone.family.text_config.num_hidden_layers - 1

        history_lengths = [len(sample.history) for sample in samples]
        history_slots = [cache.slots(sample, length) for sample, length in zip(samples, history_lengths, strict=True)]
        prompt_slots = [cache.slots(request, len(request.prompt)) for request in samples_per_request]
        read_slots = np.concatenate(history_slots + prompt_slots)
        new_slots = [slots[-length:] for slots, length in zip(history_slots, new_lengths, strict=True)]
        write_slots = np.concatenate(new_slots)
        cache.zero_new_pages(write_slots)
        self._read_index = self._pages_and_offsets(read_slots)
        self._write_index = self._pages_and_offsets(write_slots)

        # The last layer has a plan of its own, since only each episode's last token needs its output.
        prompts = [(len(request.prompt), count) for request, count in samples_per_request.items()]
        self._attentions = {}
        for is_last_layer in (False, True):
            plan = plan_continuations(new_lengths, history_lengths, prompts, is_last_layer)
            self._attentions[is_last_layer] = GatheredAttention(
                plan, sum(new_lengths), len(read_slots), backbone.device
            )

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        """Write one layer's new keys and values to the KV cache, and attend to them and to all cached before them.

        The inputs are [1, heads, tokens, dim], and the result is [1, tokens, heads, dim].
        """
        cache_views = self._cache.views_by_slot(self._attention_layers.index(layer))
        gathered = []
        for cached, new_states in zip(cache_views, (key, value), strict=True):
            cached[self._write_index] = new_states[0].transpose(0, 1).to(cached.dtype)
            # The kernels need each token's heads side by side, which indexing does not promise.
            states = cached[self._read_index].to(new_states.dtype).contiguous()  # [keys, heads, dim]
            gathered.append(states.transpose(0, 1)[None])
        keys, values = gathered  # [1, heads, keys, dim]
        attention = self._attentions[layer == self._last_layer]
        return attention(query, [keys], [values], scale).transpose(1, 2)

    def _pages_and_offsets(self, slots: np.ndarray) -> tuple[Tensor, Tensor]:
        """Split cache slots into their pages and their offsets within the page, as index tensors on the device."""
        host_index = np.stack(np.divmod(slots, self._cache.page_size))  # [2, slots], so that one copy sends both
        pages, offsets = send(host_index, self._cache.pool.device)
        return pages, offsets
