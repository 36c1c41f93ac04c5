"""Ulysses sequence parallelism, in which each rank of a group processes a slice of a sequence's tokens.

Only attention needs the whole sequence. Before it, an all-to-all gives each rank all tokens for some of the heads, and
after it another restores the slices. Every exchange is differentiable, so the ranks' gradients sum to the full one.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from opsd.types import Attention, EncodedImage, PackedSequence, Segment

# The axes of [batch, tokens, heads, dim], which is the layout of DeepSpeed's all-to-all.
_TOKEN_AXIS = 1
_HEAD_AXIS = 2


@dataclass(frozen=True, eq=False)
class SequenceShard:
    """One rank's slice of a packed sequence.

    Attributes:
        ids: [tokens] the token ids of the slice.
        positions: [tokens] or [axes, tokens] their positions.
        segments: The segments of the whole sequence, and one more for its padding if it has any.
        features: Selects those of the sequence's image features that fall into the slice.
        image_positions: Where in the slice those features go.
        logits_indices: The tokens of the slice whose hidden states are needed, padded to one length on all ranks.
        logits_order: Selects, from all ranks' concatenated hidden states, those of the whole sequence's
            `logits_indices` in order. None if the group has one rank.
    """

    ids: Tensor
    positions: Tensor
    segments: tuple[Segment, ...]
    features: Tensor | slice
    image_positions: Tensor
    logits_indices: Tensor
    logits_order: Tensor | None = None


@dataclass(frozen=True)
class SequenceGroup:
    """A group of ranks that split each sequence between them. They must make the same calls, with the same sequences.

    The default is a group of one rank, in which no method communicates.

    Attributes:
        rank: This rank's index within the group.
        size: The number of ranks in the group.
        process_group: The group's torch process group.
        device: The device on which that process group communicates. A teacher may compute on another.
    """

    rank: int = 0
    size: int = 1
    process_group: Any = None
    device: torch.device | None = None

    @property
    def local_token_slice(self) -> slice:
        """The slice of a sequence's completion tokens whose loss this rank computes.

        The tokens are interleaved among the ranks, since contiguous shards can have very different numbers of them.
        """
        return slice(self.rank, None, self.size)

    def shard(self, packed: PackedSequence) -> SequenceShard:
        """Pad a packed sequence to a multiple of the group's size, and return this rank's contiguous slice of it."""
        if self.size == 1:
            return SequenceShard(
                packed.ids,
                packed.positions,
                packed.segments,
                slice(None),
                packed.image_positions,
                packed.logits_indices,
            )

        padding = -len(packed.ids) % self.size
        shard_length = (len(packed.ids) + padding) // self.size
        ids = pad(packed.ids, (0, padding)).split(shard_length, -1)[self.rank]
        positions = pad(packed.positions, (0, padding)).split(shard_length, -1)[self.rank]
        # The padding is a prompt of its own, so that no real token attends to it.
        segments = (*packed.segments, Segment(padding, ())) if padding else packed.segments

        features = (packed.image_positions // shard_length == self.rank).nonzero()[:, 0]
        image_positions = packed.image_positions[features] % shard_length
        logits_indices, logits_order = self._shard_logits_indices(packed.logits_indices, shard_length)
        return SequenceShard(ids, positions, segments, features, image_positions, logits_indices, logits_order)

    def _shard_logits_indices(self, indices: Tensor, shard_length: int) -> tuple[Tensor, Tensor]:
        """Split the [outputs] token indices whose hidden states are needed among the shards that contain them.

        Returns:
            This rank's indices within its shard, padded with 0 to the longest list of any rank; and for each of
            `indices`, the row of its hidden state once all ranks' padded lists are concatenated.
        """
        outputs_by_rank = [(indices // shard_length == rank).nonzero()[:, 0] for rank in range(self.size)]
        max_outputs = max(len(outputs) for outputs in outputs_by_rank)
        order = torch.empty_like(indices)
        for rank, outputs in enumerate(outputs_by_rank):
            order[outputs] = rank * max_outputs + torch.arange(len(outputs))

        local_indices = indices[outputs_by_rank[self.rank]] % shard_length
        return pad(local_indices, (0, max_outputs - len(local_indices))), order

    def collect(self, hidden: Tensor, order: Tensor | None) -> Tensor:
        """Gather the ranks' [outputs, hidden] states, and return those of the whole sequence in order, on every rank.

        `order` is the shard's `logits_order`. If it is None, the sequence was not split, and `hidden` is returned.
        """
        if order is None:
            return hidden
        return self._all_gather(hidden)[order.to(hidden.device)]

    def wrap_attention(self, attention: Attention) -> Attention:
        """Wrap an attention function so that it works on a sequence which is split over the group's ranks.

        The wrapper takes this rank's tokens with all heads. Between two all-to-alls, it calls `attention` on all tokens
        with this rank's share of the heads.
        """
        if self.size == 1:
            return attention

        def to_head_shard(states: Tensor) -> Tensor:
            """Exchange [batch, heads, tokens / ranks, dim] for [batch, heads / ranks, tokens, dim]."""
            return self._all_to_all(states.transpose(1, 2), _HEAD_AXIS, _TOKEN_AXIS).transpose(1, 2)

        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
            repeats = self._key_head_repeats(key.shape[1])
            if repeats > 1:
                key = key.repeat_interleave(repeats, dim=1)
                value = value.repeat_interleave(repeats, dim=1)
            query = to_head_shard(query)
            key = to_head_shard(key)
            value = to_head_shard(value)
            # From [batch, tokens, heads / ranks, dim] back to [batch, tokens / ranks, heads, dim].
            return self._all_to_all(attention(layer, query, key, value, scale), _TOKEN_AXIS, _HEAD_AXIS)

        return attend

    def with_all_heads(self, states: Tensor, key_heads: int) -> Tensor:
        """Gather the keys or values that each rank's attention saw for its heads into [key_heads, tokens, dim]."""
        if self.size == 1:
            return states
        repeats = self._key_head_repeats(key_heads)
        return self._all_gather(states)[::repeats]

    def run_tower_by_tiles(
        self, tower: Callable[[Sequence[EncodedImage]], Tensor], images: Sequence[EncodedImage]
    ) -> Tensor:
        """Compute `tower(images)` with the images' tiles divided among the group's ranks.

        Every rank gets the vision tower's whole output, as [tiles, tokens, hidden] in the original order.
        """
        if self.size == 1:
            return tower(images)

        # Cut each image into one chunk of tiles per rank. Its digest picks the rank of the first chunk, so that
        # one-tile images spread evenly, and an image that recurs goes to the rank that has cached it.
        chunks = []
        chunk_ranks = []
        for image in images:
            for index, chunk in enumerate(image.cut(self.size)):
                if len(chunk.tiles):
                    chunks.append(chunk)
                    chunk_ranks.append((index + image.digest[0]) % self.size)
        chunks_by_rank: list[list[EncodedImage]] = [[] for _ in range(self.size)]
        for rank, chunk in zip(chunk_ranks, chunks, strict=True):
            chunks_by_rank[rank].append(chunk)
        local_outputs = tower(chunks_by_rank[self.rank])

        # A gather needs equal sizes, so every rank pads its outputs to the largest number of tiles.
        tile_counts_by_rank = []
        for rank_chunks in chunks_by_rank:
            tile_counts_by_rank.append([len(chunk.tiles) for chunk in rank_chunks])
        max_tiles = max(sum(tile_counts) for tile_counts in tile_counts_by_rank)
        padding = (0, 0, 0, 0, 0, max_tiles - len(local_outputs))
        outputs_by_rank = self._all_gather(pad(local_outputs, padding)).split(max_tiles)

        chunk_outputs_by_rank = []
        for outputs, tile_counts in zip(outputs_by_rank, tile_counts_by_rank, strict=True):
            chunk_outputs = outputs[: sum(tile_counts)].split(tile_counts)
            chunk_outputs_by_rank.append(iter(chunk_outputs))
        return torch.cat([next(chunk_outputs_by_rank[rank]) for rank in chunk_ranks])

    def _key_head_repeats(self, key_heads: int) -> int:
        """Return how often each key head must be repeated so that the heads divide evenly among the ranks.

        Every rank then gets the keys that belong to its query heads.
        """
        return math.lcm(key_heads, self.size) // key_heads

    def _all_gather(self, rows: Tensor) -> Tensor:
        """Concatenate all ranks' equally shaped tensors along their first axis, differentiably."""
        # An all-to-all of one copy per rank is an all-gather.
        copies = rows.flatten(1)[None, :, None].expand(-1, -1, self.size, -1)  # [1, rows, ranks, elements]
        return self._all_to_all(copies, _HEAD_AXIS, _TOKEN_AXIS).reshape(-1, *rows.shape[1:])

    def _all_to_all(self, states: Tensor, scatter_axis: int, gather_axis: int) -> Tensor:
        """Split a tensor among the ranks along `scatter_axis`, and join the received parts along `gather_axis`.

        The exchange is differentiable, and its result is on the device of `states`.
        """
        from deepspeed.sequence.layer import _SeqAllToAll  # slow to import

        outgoing = states.to(self.device).contiguous()
        return _SeqAllToAll.apply(self.process_group, outgoing, scatter_axis, gather_axis, 0).to(states.device)


NO_SEQUENCE_PARALLELISM = SequenceGroup()  # the group of a rank without sequence parallelism
