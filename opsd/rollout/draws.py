"""Draws one id a row from the softmax of its logits, and the form of that in plain torch.

A draw is a race: each candidate's mass is divided by an exponential waiting time, and the largest quotient wins. Blocks
of ids race first, and then the ids of the winning block, so a token needs about 2 * sqrt(vocabulary) random numbers.
Unlike a search of the cumulative sum, a race seldom ends otherwise when the logits are rounded differently.
"""

from typing import Protocol

import torch
from torch import Tensor
from torch.nn.functional import pad

from opsd.config import RolloutSettings
from opsd.rollout.noise import waiting_times
from opsd.rollout.truncation import truncate

NOT_FINITE = -1  # stands in for the token of a row whose logits are broken
_SMALLEST_BLOCK = 16
# Drawing noise takes about 80 operations however much is drawn. So many numbers repay that, and fit a CPU's cache.
_NUMBERS_AT_ONCE = 1 << 16


def block_size(width: int) -> int:
    """Return the least power of two whose square covers so many ids."""
    bits = (width - 1).bit_length()
    return max(_SMALLEST_BLOCK, 1 << (bits + 1) // 2)


class Draws(Protocol):
    """The next few draws of a batch of samples."""

    def __init__(self, keys: Tensor, positions: Tensor, steps: int, settings: RolloutSettings) -> None:
        """Each row has its generator's key, and its token's position at step 0. The temperature is above 0."""

    def __call__(self, logits: Tensor, step: int) -> Tensor:
        """Draw [rows] ids from [rows, width] logits of any floating type, which may be overwritten."""


class TorchDraws:
    def __init__(self, keys: Tensor, positions: Tensor, steps: int, settings: RolloutSettings) -> None:
        self._keys = keys
        self._positions = positions
        self._steps = steps
        self._settings = settings
        self._rows = torch.arange(len(keys), device=keys.device)
        self._noise_by_step: dict[int, Tensor] = {}

    def __call__(self, logits: Tensor, step: int) -> Tensor:
        rows, width = logits.shape
        size = block_size(width)
        masses = self._probabilities(logits)
        if width % size:
            masses = pad(masses, (0, -width % size))
        blocks = masses.view(rows, -1, size)

        block_count = blocks.shape[1]
        id_times, block_times = self.noise(step, size + block_count).split_with_sizes([size, block_count], 1)
        best_quotient, block = blocks.sum(-1).div_(block_times).max(-1)
        place = blocks[self._rows, block].div_(id_times).argmax(-1)
        # The softmax of a broken row is NaN throughout.
        return place.add_(block, alpha=size).masked_fill_(best_quotient.isnan(), NOT_FINITE)

    def noise(self, step: int, count: int) -> Tensor:
        """Return a step's [rows, count] waiting times. Those of the following steps are drawn with them."""
        if step not in self._noise_by_step:
            steps_at_once = max(1, _NUMBERS_AT_ONCE // (len(self._keys) * count))
            steps = torch.arange(step, min(step + steps_at_once, self._steps), device=self._keys.device)
            times = waiting_times(self._keys, self._positions + steps[:, None], count)
            self._noise_by_step = dict(enumerate(times.unbind(), start=step))
        return self._noise_by_step[step]

    def _probabilities(self, logits: Tensor) -> Tensor:
        settings = self._settings
        logits = logits.float().contiguous()
        if settings.temperature != 1:
            logits = logits.div_(settings.temperature)
        logits = truncate(logits, settings.top_k, settings.top_p)
        # In place, since a CPU takes longer to map so much new memory than to fill it.
        return torch.softmax(logits, -1, out=logits)
