"""A frozen vision tower that remembers its outputs."""

from collections import OrderedDict

import torch
from torch import Tensor, nn

from opsd.types import EncodedImage


class FrozenTower:
    """Not a module, so that no engine partitions it: ranks miss the cache at different times.

    Outputs stay on the device until `release`, whatever the capacity, so an image is encoded once a step. They then
    move to a least-recently-used store in host memory.
    """

    def __init__(self, tower: nn.Module, capacity_bytes: int) -> None:
        self.module = tower
        self.capacity_bytes = capacity_bytes
        self.stored_bytes = 0
        self._in_use: dict[bytes, Tensor] = {}
        self._stored: OrderedDict[bytes, Tensor] = OrderedDict()

    @torch.no_grad()
    def __call__(self, image: EncodedImage) -> Tensor:
        if image.digest not in self._in_use:
            weight = next(self.module.parameters())
            if image.digest in self._stored:
                features = self._stored[image.digest].to(weight.device)
            else:
                # One image a call: the output then cannot depend on which others were cached.
                features = self.module(image.tiles.to(weight.device, weight.dtype), images=[image])
            self._in_use[image.digest] = features
        return self._in_use[image.digest]

    def release(self) -> None:
        for digest, features in self._in_use.items():
            if digest in self._stored:
                self._stored.move_to_end(digest)
            elif features.nbytes <= self.capacity_bytes:
                self._stored[digest] = features.cpu()
                self.stored_bytes += features.nbytes
        self._in_use.clear()
        while self.stored_bytes > self.capacity_bytes:
            self.stored_bytes -= self._stored.popitem(last=False)[1].nbytes


def same_weights(first: nn.Module, second: nn.Module) -> bool:
    ours, theirs = first.state_dict(), second.state_dict()
    return ours.keys() == theirs.keys() and all(
        weight.dtype == theirs[name].dtype and torch.equal(weight, theirs[name].to(weight.device))
        for name, weight in ours.items()
    )
