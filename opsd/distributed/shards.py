"""The gathering of ZeRO-3's partitioned weights, for ranks that each work at their own pace.

A gather is a collective call, but ranks differ in how many forward passes they run, and some run none. So before each
gather they vote on the weight: the first that any of them needs. A rank that does not need it still sends its shard.
"""

import ctypes
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from opsd.signals import StopRequest

# A rank votes with the index of the weight that it needs, or with one of these. The lowest vote wins.
_FAILED = -1
_FINISHED = 2**62


class OtherRankFailed(BaseException):
    """Raised by a gather when another rank has failed. `World.sync_errors` raises that rank's error instead."""


class ShardGatherer:
    """The registry of all partitioned weights, which lets a rank gather one while the others do something else.

    Ranks may ask for different weights only inside `World.sync_errors`, which calls `finish` at its end.
    """

    def __init__(self) -> None:
        self._weights: list[Tensor] = []
        self._indices: dict[Tensor, int] = {}  # into `_weights`
        self._host_group: Any = None
        self._stop: StopRequest | None = None  # None while the gatherer is not open

    def open(self, host_group: Any, stop: StopRequest) -> None:
        """Enable gathers, with votes over `host_group`. Every rank must call this.

        It must come before any work that could fail on one rank alone, so that all ranks take part in `finish`.
        """
        self._host_group = host_group
        self._stop = stop

    def close(self) -> None:
        """Disable gathers and forget all weights, so that their memory can be freed."""
        self._weights = []
        self._indices = {}
        self._host_group = None
        self._stop = None

    def add(self, weights: Iterable[Tensor]) -> None:
        """Register weights that DeepSpeed has partitioned. Every rank must add the same ones in the same order."""
        for weight in weights:
            if weight not in self._indices:
                self._indices[weight] = len(self._weights)
                self._weights.append(weight)

    def __contains__(self, weight: Tensor) -> bool:
        return weight in self._indices

    def whole(self, weight: Any) -> Tensor:
        """Return a weight's full values, gathering them if it is partitioned. The weight itself stays partitioned.

        Until it is this weight's turn, this rank takes part in the gathers that other ranks need. Raises
        `OtherRankFailed` if one of them has failed.
        """
        if weight not in self or weight.ds_status.name == "AVAILABLE":
            return weight.detach()
        index = self._indices[weight]
        while True:
            gathered_index, gathered = self._vote_and_gather(index)
            if gathered is None:
                raise OtherRankFailed
            if gathered_index == index:
                return gathered

    def finish(self, has_failed: bool) -> None:
        """Take part in the other ranks' gathers until all have finished, or make them give up if this rank failed."""
        if self._stop is None:
            return
        vote = _FAILED if has_failed else _FINISHED
        while True:
            # Index the result, so that a gathered weight is freed before the next one arrives.
            winning_vote = self._vote_and_gather(vote)[0]
            if winning_vote in (_FAILED, _FINISHED):
                return

    def _vote_and_gather(self, vote: int) -> tuple[int, Tensor | None]:
        """Agree with the other ranks on the lowest vote, and gather the weight that has this index.

        Returns:
            The winning vote and the gathered weight, which is None if a rank has failed or all have finished.
        """
        assert self._stop is not None
        with self._stop.deferred():
            votes = torch.tensor([vote])
            if dist.get_world_size() > 1:
                dist.all_reduce(votes, dist.ReduceOp.MIN, self._host_group)
            winning_vote = int(votes)
            if winning_vote == _FAILED:
                # No stop may intervene: this rank's next collective call must be the one that the others make.
                self._stop.end_interrupting()
            if winning_vote in (_FAILED, _FINISHED):
                return winning_vote, None
            return winning_vote, _gather(self._weights[winning_vote])


def trim_host_heap(tensor: Tensor) -> None:
    """Return freed heap memory to the system with `malloc_trim`, if `tensor` is on the CPU and has at least 1 MiB.

    glibc keeps the gaps that large, short-lived tensors leave between lasting ones, and they add up to whole models.
    """
    if not tensor.is_cpu or tensor.nbytes < 2**20:
        return
    malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)  # only glibc has it
    if malloc_trim:
        malloc_trim(0)


def _gather(weight: Any) -> Tensor:
    """Gather a partitioned weight into a new tensor. Every rank must call this for the same weight.

    The weight itself is left as it was, since this rank may be in the middle of a module that uses it.
    """
    shard = weight.ds_tensor
    trim_host_heap(shard)
    is_plain_shard = shard.dtype == weight.dtype and len(shard) == shard.ds_numel  # neither quantized nor on disk
    if weight.is_cpu and is_plain_shard:
        return _gather_by_broadcasts(weight)
    return _gather_by_deepspeed(weight)


def _gather_by_deepspeed(weight: Any) -> Tensor:
    """Gather a partitioned weight with DeepSpeed's all-gather, and then put the weight back as it was."""
    original_data = weight.data
    weight.all_gather_coalesced([weight]).wait()
    gathered: Tensor = weight.data
    weight.partition()
    weight.data = original_data
    return gathered


def _gather_by_broadcasts(weight: Any) -> Tensor:
    """Gather a partitioned CPU weight with one broadcast per rank, since gloo's all-gather would need a second copy."""
    shards = weight.ds_tensor.new_empty(dist.get_world_size(), len(weight.ds_tensor))  # [ranks, shard elements]
    shards[dist.get_rank()] = weight.ds_tensor
    for rank, shard in enumerate(shards):
        dist.broadcast(shard, rank)
    return shards.flatten()[: weight.ds_numel].view(weight.ds_shape)
