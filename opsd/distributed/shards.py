"""Gathers partitioned weights for ranks that each work at their own pace.

A gather is a collective call, but ranks differ in how many passes they make, and some make none. So before each one
they agree on the weight: the first that any of them waits for. A rank that does not need it still sends its shard.
"""

import ctypes
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from opsd.signals import StopRequest

_FAILED, _FINISHED = -1, 2**62


class Abandoned(BaseException):
    """Another rank has failed. `World.sync_errors` puts that rank's error in its place."""


class Shards:
    """Ranks may ask for different weights only inside `World.sync_errors`, whose end calls `finish`."""

    def __init__(self) -> None:
        self._weights: list[Tensor] = []
        self._numbers: dict[Tensor, int] = {}
        self._link: tuple[Any, StopRequest] | None = None

    def open(self, host_group: Any, stop: StopRequest) -> None:
        """Every rank calls it, ahead of any work that could fail on one alone."""
        self._link = host_group, stop

    def close(self) -> None:
        """Lets go of the weights."""
        self._weights, self._numbers, self._link = [], {}, None

    def add(self, weights: Iterable[Tensor]) -> None:
        """Of DeepSpeed's, in the same order on every rank."""
        for weight in weights:
            if self._numbers.setdefault(weight, len(self._weights)) == len(self._weights):
                self._weights.append(weight)

    def __contains__(self, weight: Tensor) -> bool:
        return weight in self._numbers

    def whole(self, weight: Any) -> Tensor:
        """The values of any weight. One that is partitioned stays so."""
        if weight not in self or weight.ds_status.name == "AVAILABLE":
            return weight.detach()
        while True:
            number, gathered = self._round(self._numbers[weight])
            if gathered is None:
                raise Abandoned
            if number == self._numbers[weight]:
                return gathered

    def finish(self, has_failed: bool) -> None:
        """Serves the other ranks until they have finished too, or tells them to give up."""
        while self._link and self._round(_FAILED if has_failed else _FINISHED)[1] is not None:
            pass

    def _round(self, wanted: int) -> tuple[int, Tensor | None]:
        assert self._link
        group, stop = self._link
        with stop.deferred():
            agreed = torch.tensor([wanted])
            if dist.get_world_size() > 1:
                dist.all_reduce(agreed, dist.ReduceOp.MIN, group)
            if (number := int(agreed)) == _FAILED:
                stop.end_interrupting()  # this rank's next call must be the one that all the others make
            return number, None if number in (_FAILED, _FINISHED) else _gather(self._weights[number])


def return_freed_memory(after: Tensor) -> None:
    """glibc keeps the gaps that large, short-lived tensors leave between lasting ones. They add up to whole models."""
    if after.is_cpu and after.nbytes >= 2**20 and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def _gather(weight: Any) -> Tensor:
    """The weight is left as it was, since this rank may be in the middle of a module that reads it."""
    shard = weight.ds_tensor
    return_freed_memory(shard)
    is_plain = (shard.dtype, len(shard)) == (weight.dtype, shard.ds_numel)  # neither quantized nor on disk
    return (_by_broadcasts if weight.is_cpu and is_plain else _by_deepspeed)(weight)


def _by_deepspeed(weight: Any) -> Tensor:
    held = weight.data
    weight.all_gather_coalesced([weight]).wait()
    gathered: Tensor = weight.data
    weight.partition()
    weight.data = held
    return gathered


def _by_broadcasts(weight: Any) -> Tensor:
    """gloo's all-gather would hold a second copy of the result."""
    parts = weight.ds_tensor.new_empty(dist.get_world_size(), len(weight.ds_tensor))
    parts[dist.get_rank()] = weight.ds_tensor
    for rank, part in enumerate(parts):
        dist.broadcast(part, rank)
    return parts.flatten()[: weight.ds_numel].view(weight.ds_shape)
