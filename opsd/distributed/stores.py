"""Where a model's large weights wait between their uses: on its device, on others, or partitioned over the ranks."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from opsd.distributed.shards import return_freed_memory
from opsd.distributed.world import World


def placeholder(like: Tensor, device: torch.device) -> Tensor:
    """It has a weight's shape and takes no memory. It is NaN, so that reading it by mistake cannot go unseen."""
    return torch.full((), torch.nan if like.is_floating_point() else 0, dtype=like.dtype, device=device).expand_as(like)


class WeightStore:
    """This one leaves each weight whole on the `device` that computes with it. The others leave a placeholder there."""

    streams = False  # whether it takes any weights away

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def put(self, weight: nn.Parameter, value: Tensor) -> None:
        weight.data = value.to(self.device, copy=True)

    def __contains__(self, weight: Tensor) -> bool:
        return False

    def whole(self, weight: Tensor) -> Tensor:
        """On `device`."""
        return weight.detach()

    def part(self, weight: Tensor) -> Tensor:
        """What this rank holds of it. Writing there changes the weight."""
        return weight.detach()

    def part_of(self, weight: Tensor, value: Tensor) -> Tensor:
        """The same part of a `value` that has the weight's shape."""
        return value

    def assembled(self, weight: Tensor, part: Tensor) -> Tensor:
        """The inverse of `part_of`. Every rank must ask for the same."""
        return part

    def share(self, weight: Tensor, original: Tensor) -> None:
        """Says that `weight` will always equal another, whose memory it may then use."""


class Parked(WeightStore):
    """Divides the weights evenly among `homes`: host memory, or several GPUs."""

    streams = True

    def __init__(self, device: torch.device, homes: Sequence[torch.device]) -> None:
        super().__init__(device)
        self._loads, self._values = dict.fromkeys(homes, 0), dict[Tensor, Tensor]()

    def put(self, weight: nn.Parameter, value: Tensor) -> None:
        home = min(self._loads, key=self._loads.__getitem__)
        self._loads[home] += value.nbytes
        # A GPU reads pinned memory several times as fast, and beside its other work.
        pinned = home.type == "cpu" and self.device.type == "cuda"
        self._values[weight] = torch.empty(value.shape, dtype=value.dtype, device=home, pin_memory=pinned).copy_(value)
        weight.data = placeholder(value, self.device)

    def __contains__(self, weight: Tensor) -> bool:
        return weight in self._values

    def whole(self, weight: Tensor) -> Tensor:
        return self.part(weight).to(self.device, non_blocking=True)

    def part(self, weight: Tensor) -> Tensor:
        return self._values.get(weight, weight).detach()

    def share(self, weight: Tensor, original: Tensor) -> None:
        if original in self:
            self._values[weight] = self._values[original]


class Partitioned(WeightStore):
    """ZeRO-3's partitions: each rank has an equal stretch of each weight. Only `whole` and `assembled` communicate."""

    streams = True

    def __init__(self, world: World, partitioner: Any) -> None:
        """`partitioner` is a `deepspeed.zero.Init`."""
        super().__init__(world.device)
        self._world, self._partitioner = world, partitioner
        world.shards.open(world.host_group, world.stop)

    def put(self, weight: Any, value: Tensor) -> None:
        # DeepSpeed's public way begins with a broadcast, which a rank that had failed to read its files would miss.
        weight.data = value
        self._partitioner._convert_to_deepspeed_param(weight)
        weight.partition()
        weight.data = placeholder(value, self.device)
        self._world.shards.add([weight])
        return_freed_memory(value)

    def __contains__(self, weight: Tensor) -> bool:
        return weight in self._world.shards

    def whole(self, weight: Tensor) -> Tensor:
        return self._world.shards.whole(weight)

    def part(self, weight: Any) -> Tensor:
        return weight.ds_tensor if weight in self else weight.detach()

    def part_of(self, weight: Tensor, value: Tensor) -> Tensor:
        if weight not in self:
            return value
        size = len(self.part(weight))
        own = value.flatten()[self._world.rank * size :][:size]
        return pad(own, (0, size - len(own)))

    def assembled(self, weight: Tensor, part: Tensor) -> Tensor:
        if weight not in self:
            return part
        parts = part.new_empty(self._world.size, len(part), device=self.device)
        torch.distributed.all_gather(list(parts), part.to(self.device))
        return parts.flatten()[: weight.numel()].view(weight.shape)

    def share(self, weight: Tensor, original: Tensor) -> None:
        ours, theirs = self.part(weight), self.part(original)
        if original in self and (ours.shape, ours.dtype, ours.device) == (theirs.shape, theirs.dtype, theirs.device):
            ours.data = theirs.data
