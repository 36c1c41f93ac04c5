"""The storage of a model's large weights between uses: on its device, offloaded, or partitioned over the ranks."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from opsd.distributed.shards import trim_host_heap
from opsd.distributed.world import World


def placeholder(like: Tensor, device: torch.device) -> Tensor:
    """Return a stand-in with a weight's shape and dtype that takes no memory, as a single expanded element.

    A floating-point placeholder is NaN, so that computing with it by mistake cannot go unnoticed.
    """
    fill_value = torch.nan if like.is_floating_point() else 0
    return torch.full((), fill_value, dtype=like.dtype, device=device).expand_as(like)


class WeightStore:
    """The place where a model's weights are kept. This base class keeps each one whole on the compute `device`.

    Subclasses move the values elsewhere and leave a placeholder in the parameter. `weight in store` says whether a
    weight has been moved.
    """

    streams = False  # whether weights are moved away, and must be fetched with `whole` for each forward pass

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def put(self, weight: nn.Parameter, value: Tensor) -> None:
        """Store a copy of `value` as the contents of a parameter, while its model is loaded."""
        weight.data = value.to(self.device, copy=True)

    def __contains__(self, weight: Tensor) -> bool:
        return False

    def whole(self, weight: Tensor) -> Tensor:
        """Return a weight's full values on the compute device, wherever they are stored."""
        return weight.detach()

    def part(self, weight: Tensor) -> Tensor:
        """Return this rank's stored part of a weight, which is all of it unless it is partitioned. It is not a copy."""
        return weight.detach()

    def part_of(self, weight: Tensor, value: Tensor) -> Tensor:
        """Cut out of `value`, which has the weight's full shape, the same part that this rank stores of the weight."""
        return value

    def assembled(self, weight: Tensor, part: Tensor) -> Tensor:
        """Rebuild a tensor of the weight's full shape from each rank's `part`. This is the inverse of `part_of`.

        Every rank must call it for the same weight.
        """
        return part

    def share(self, weight: Tensor, original: Tensor) -> None:
        """Declare that `weight` will always equal `original`, so that a store which moved both may keep one copy."""


class OffloadedStore(WeightStore):
    """A store that offloads whole weights, evenly over the devices in `homes`: host memory, or several GPUs."""

    streams = True

    def __init__(self, device: torch.device, homes: Sequence[torch.device]) -> None:
        super().__init__(device)
        self._bytes_by_home = dict.fromkeys(homes, 0)
        self._offloaded: dict[Tensor, Tensor] = {}  # each weight's values

    def put(self, weight: nn.Parameter, value: Tensor) -> None:
        """Copy `value` to the offload device that has the fewest bytes so far, and leave a placeholder in `weight`."""
        home = min(self._bytes_by_home, key=lambda device: self._bytes_by_home[device])
        self._bytes_by_home[home] += value.nbytes
        # A GPU copies from pinned memory several times as fast, and can overlap that with its other work.
        is_pinned = home.type == "cpu" and self.device.type == "cuda"
        storage = torch.empty(value.shape, dtype=value.dtype, device=home, pin_memory=is_pinned)
        self._offloaded[weight] = storage.copy_(value)
        weight.data = placeholder(value, self.device)

    def __contains__(self, weight: Tensor) -> bool:
        return weight in self._offloaded

    def whole(self, weight: Tensor) -> Tensor:
        """Copy an offloaded weight to the compute device, without blocking the host."""
        return self.part(weight).to(self.device, non_blocking=True)

    def part(self, weight: Tensor) -> Tensor:
        """Return a weight's values where they are stored, without a copy: offloaded, or else in the weight itself."""
        return self._offloaded.get(weight, weight).detach()

    def share(self, weight: Tensor, original: Tensor) -> None:
        """Make `weight` use the offloaded values of `original`, which it will always equal, to save their memory."""
        if original in self:
            self._offloaded[weight] = self._offloaded[original]


class PartitionedStore(WeightStore):
    """A store of ZeRO-3 partitions, in which each rank has an equal shard of every flattened weight.

    Only `whole` and `assembled` communicate.
    """

    streams = True

    def __init__(self, world: World, partitioner: Any) -> None:
        """Create a store that partitions weights with `partitioner`, a `deepspeed.zero.Init`."""
        super().__init__(world.device)
        self._world = world
        self._partitioner = partitioner
        world.shards.open(world.host_group, world.stop)

    def put(self, weight: Any, value: Tensor) -> None:
        """Turn `weight` into a ZeRO-3 parameter with this rank's shard of `value`, and leave a placeholder in it."""
        # DeepSpeed's public API begins with a broadcast, which a rank that had failed to read its files would miss.
        weight.data = value
        self._partitioner._convert_to_deepspeed_param(weight)
        weight.partition()
        weight.data = placeholder(value, self.device)
        self._world.shards.add([weight])
        trim_host_heap(value)

    def __contains__(self, weight: Tensor) -> bool:
        return weight in self._world.shards

    def whole(self, weight: Tensor) -> Tensor:
        """Gather a weight's full values from all ranks' shards. The weight itself stays partitioned."""
        return self._world.shards.whole(weight)

    def part(self, weight: Any) -> Tensor:
        """Return this rank's flat shard of a weight, or all of one that is not partitioned. It is not a copy."""
        return weight.ds_tensor if weight in self else weight.detach()

    def part_of(self, weight: Tensor, value: Tensor) -> Tensor:
        """Cut this rank's flat shard out of `value`, which has the weight's full shape, as ZeRO-3 cuts the weight."""
        if weight not in self:
            return value
        shard_size = len(self.part(weight))
        start = self._world.rank * shard_size
        shard = value.flatten()[start : start + shard_size]
        return pad(shard, (0, shard_size - len(shard)))  # the last ranks' shards may run past the end

    def assembled(self, weight: Tensor, part: Tensor) -> Tensor:
        """All-gather each rank's flat `part` into a tensor of the weight's full shape. Every rank must call this."""
        if weight not in self:
            return part
        shards = part.new_empty(self._world.size, len(part), device=self.device)  # [ranks, shard size]
        torch.distributed.all_gather(list(shards), part.to(self.device))
        return shards.flatten()[: weight.numel()].view(weight.shape)

    def share(self, weight: Tensor, original: Tensor) -> None:
        """Make `weight` use the shard of `original`, which it will always equal, if the two are stored alike."""
        if original not in self:
            return
        shard = self.part(weight)
        original_shard = self.part(original)
        if (
            shard.shape == original_shard.shape
            and shard.dtype == original_shard.dtype
            and shard.device == original_shard.device
        ):
            shard.data = original_shard.data
