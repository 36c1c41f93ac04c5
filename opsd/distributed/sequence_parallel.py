"""Ulysses sequence parallelism: the ranks of a group each hold a slice of a sequence's tokens.

Only attention needs the whole sequence. Before it, an all-to-all gives each rank all tokens for some of the heads, and
after it another gives the slices back. Every exchange is differentiable, so the ranks' gradients add up to the whole.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from opsd.types import Attention, EncodedImage, PackedSequence, Segment

_TOKENS, _HEADS = 1, 2  # axes, as DeepSpeed lays them out


@dataclass(frozen=True, eq=False)
class SequenceShard:
    """One rank's tokens of a sequence."""

    ids: Tensor
    positions: Tensor
    segments: tuple[Segment, ...]  # of the whole sequence, with its padding
    features: Tensor | slice  # which of the sequence's image features fall here
    image_positions: Tensor  # and where
    logits_indices: Tensor  # as many on every rank
    logits_order: Tensor | None = None  # puts all ranks' hidden states in the order of the sequence's `logits_indices`


@dataclass(frozen=True)
class SequenceGroup:
    """Its ranks must make the same calls, with the same sequences."""

    rank: int = 0
    size: int = 1
    process_group: Any = None
    device: torch.device | None = None  # where the group's backend works; a teacher may be elsewhere

    @property
    def own_tokens(self) -> slice:
        """The completion tokens whose loss this rank takes. Interleaved, since slices would hold unequal numbers."""
        return slice(self.rank, None, self.size)

    def shard(self, packed: PackedSequence) -> SequenceShard:
        ids, positions, at_images, indices = packed.ids, packed.positions, packed.image_positions, packed.logits_indices
        if self.size == 1:
            return SequenceShard(ids, positions, packed.segments, slice(None), at_images, indices)
        # The padding is a prompt of its own, which nothing attends to and nothing reads.
        padding = -len(ids) % self.size
        length = (len(ids) + padding) // self.size
        ids, positions = (pad(each, (0, padding)).split(length, -1)[self.rank] for each in (ids, positions))
        segments = (*packed.segments, Segment(padding, ())) if padding else packed.segments
        features = (at_images // length == self.rank).nonzero()[:, 0]

        places = [(indices // length == rank).nonzero()[:, 0] for rank in range(self.size)]
        most, order = max(map(len, places)), torch.empty_like(indices)
        for rank, own in enumerate(places):
            order[own] = rank * most + torch.arange(len(own))
        own_indices = pad(indices[places[self.rank]] % length, (0, most - len(places[self.rank])))
        return SequenceShard(ids, positions, segments, features, at_images[features] % length, own_indices, order)

    def collect(self, hidden: Tensor, order: Tensor | None) -> Tensor:
        return hidden if order is None else self._gather(hidden)[order.to(hidden.device)]

    def across_ranks(self, attention: Attention) -> Attention:
        """`attention` gets the whole sequence, and this rank's heads."""

        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
            if (copies := self._copies(key.shape[1])) > 1:
                key, value = key.repeat_interleave(copies, dim=1), value.repeat_interleave(copies, dim=1)
            query, key, value = (
                self._exchange(each.transpose(1, 2), _HEADS, _TOKENS).transpose(1, 2) for each in (query, key, value)
            )
            return self._exchange(attention(layer, query, key, value, scale), _TOKENS, _HEADS)

        return attention if self.size == 1 else attend

    def with_all_heads(self, states: Tensor, key_heads: int) -> Tensor:
        """[key_heads, tokens, dim], from the keys or values that attention saw on this rank."""
        return states if self.size == 1 else self._gather(states)[:: self._copies(key_heads)]

    def by_tiles(self, tower: Callable[[Sequence[EncodedImage]], Tensor], images: Sequence[EncodedImage]) -> Tensor:
        """`tower(images)`, with each rank reading a share of the tiles."""
        if self.size == 1:
            return tower(images)
        # The digest picks the first rank. One-tile images then spread evenly, and each returns to its rank's cache.
        runs = [
            ((number + image.digest[0]) % self.size, run)
            for image in images
            for number, run in enumerate(image.cut(self.size))
            if len(run.tiles)
        ]
        outputs = tower([run for rank, run in runs if rank == self.rank])
        lengths = [[len(run.tiles) for owner, run in runs if owner == rank] for rank in range(self.size)]
        most = max(map(sum, lengths))
        by_rank = self._gather(pad(outputs, (0, 0, 0, 0, 0, most - len(outputs)))).split(most)
        pieces = [iter(each[: sum(own)].split(own)) for each, own in zip(by_rank, lengths, strict=True)]
        return torch.cat([next(pieces[rank]) for rank, _ in runs])

    def _copies(self, key_heads: int) -> int:
        """How often each key head is repeated, so that every rank gets the keys of its query heads."""
        return math.lcm(key_heads, self.size) // key_heads

    def _gather(self, rows: Tensor) -> Tensor:
        """All ranks' rows, end to end."""
        for_each_rank = rows.flatten(1)[None, :, None].expand(-1, -1, self.size, -1)
        return self._exchange(for_each_rank, _HEADS, _TOKENS).reshape(-1, *rows.shape[1:])

    def _exchange(self, states: Tensor, scattered: int, gathered: int) -> Tensor:
        from deepspeed.sequence.layer import _SeqAllToAll  # slow to import

        sent = states.to(self.device).contiguous()
        return _SeqAllToAll.apply(self.process_group, sent, scattered, gathered, 0).to(states.device)


ALONE = SequenceGroup()
