"""A teacher that follows the student: the live student, or an exponential moving average of it."""

from collections.abc import Mapping

import torch
from torch import Tensor


class MovingAverage:
    """Holds only the weights that train. The teacher shares the rest with the student, or has them frozen."""

    def __init__(self, pairs: Mapping[str, tuple[Tensor, Tensor]], rate: float) -> None:
        """`pairs` has the student's weight and the teacher's, by name. A rate of 1 gives the live student."""
        self._pairs, self._rate = pairs, rate
        # A step of 0.001 of the gap is lost on a bfloat16 weight. For a float32 one, this is the same memory.
        self.averages = {name: theirs.detach().float() for name, (_, theirs) in pairs.items()} if rate < 1 else {}

    @torch.no_grad()
    def follow(self) -> None:
        """The student's weights must be whole."""
        for name, (ours, theirs) in self._pairs.items():
            if name in self.averages:
                ours = self.averages[name].lerp_(ours.to(theirs.device, torch.float32), self._rate)
            theirs.copy_(ours)

    @torch.no_grad()
    def restore(self, averages: Mapping[str, Tensor]) -> None:
        """The student's weights must be whole, and already restored."""
        for name, (ours, theirs) in self._pairs.items():
            theirs.copy_(self.averages[name].copy_(averages[name]) if name in self.averages else ours)
