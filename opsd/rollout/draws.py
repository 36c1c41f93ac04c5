"""Drawing one token per row from the softmax of its logits: the `Draws` protocol, and its plain torch implementation.

A draw is an exponential race, which is equivalent to the Gumbel-max trick: each candidate's probability is divided by a
random exponential waiting time, and the largest quotient wins. The vocabulary is cut into blocks. The blocks race
first, and then the ids of the winning block, so a token needs only about 2 * sqrt(vocabulary) random numbers.

Unlike a search of the cumulative sum, a race seldom has another winner when the logits are rounded differently.
"""

from typing import Protocol

import torch
from torch import Tensor
from torch.nn.functional import pad

from opsd.config import RolloutSettings
from opsd.rollout.noise import waiting_times
from opsd.rollout.truncation import truncate

NOT_FINITE = -1  # returned in place of a token for a row whose logits are not finite
_MIN_BLOCK_SIZE = 16
# Computing noise takes about 80 torch operations, however many numbers they produce. This many numbers amortise that
# cost, and still fit in a CPU's cache.
_NOISE_CHUNK_SIZE = 1 << 16


def block_size(width: int) -> int:
    """Return the number of ids per block when a vocabulary of `width` ids is drawn from in two stages.

    It is the smallest power of two, from 16 up, whose square is at least `width`. So the number of blocks never exceeds
    the size of a block.
    """
    width_bits = (width - 1).bit_length()
    block_bits = (width_bits + 1) // 2
    return max(_MIN_BLOCK_SIZE, 1 << block_bits)


class Draws(Protocol):
    """The random token draws of one batch of samples, for its next few decode steps."""

    def __init__(self, keys: Tensor, positions: Tensor, steps: int, settings: RolloutSettings) -> None:
        """Prepare the draws of `steps` decode steps.

        Args:
            keys: [rows] Philox keys, each derived from a sample's seed.
            positions: [rows] index within each sample of the token that is drawn at step 0.
            steps: The number of steps that may be drawn.
            settings: The source of `temperature`, which must be above 0, `top_k` and `top_p`.
        """

    def __call__(self, logits: Tensor, step: int) -> Tensor:
        """Draw [rows] token ids from [rows, width] logits of any floating dtype, which may be overwritten.

        A row whose logits are not finite gets `NOT_FINITE`.
        """


class TorchDraws:
    """The plain torch implementation of `Draws`, which runs on any device."""

    def __init__(self, keys: Tensor, positions: Tensor, steps: int, settings: RolloutSettings) -> None:
        self._keys = keys
        self._positions = positions
        self._steps = steps
        self._settings = settings
        self._rows = torch.arange(len(keys), device=keys.device)
        self._noise_by_step: dict[int, Tensor] = {}

    def __call__(self, logits: Tensor, step: int) -> Tensor:
        """Draw [rows] token ids from [rows, width] logits: first a block of ids, and then an id within that block.

        Each stage divides the probabilities by exponential noise and takes the argmax, which samples from them. The
        logits may be overwritten. A row whose logits are not finite gets `NOT_FINITE`.
        """
        num_rows, width = logits.shape
        size = block_size(width)
        probabilities = self._probabilities(logits)  # [rows, width]
        if width % size:
            probabilities = pad(probabilities, (0, -width % size))
        blocks = probabilities.view(num_rows, -1, size)  # [rows, blocks, size]
        num_blocks = blocks.shape[1]

        noise = self.noise(step, size + num_blocks)
        id_times, block_times = noise.split_with_sizes([size, num_blocks], 1)  # [rows, size], [rows, blocks]
        best_quotient, block = blocks.sum(-1).div_(block_times).max(-1)  # [rows]
        index_in_block = blocks[self._rows, block].div_(id_times).argmax(-1)  # [rows]
        tokens = index_in_block.add_(block, alpha=size)
        # The softmax of a row that is not finite is NaN throughout.
        return tokens.masked_fill_(best_quotient.isnan(), NOT_FINITE)

    def noise(self, step: int, count: int) -> Tensor:
        """Return the [rows, count] exponential random numbers for one decode step.

        The noise of several following steps is computed in the same call and cached, since that costs little more.
        """
        if step not in self._noise_by_step:
            numbers_per_step = len(self._keys) * count
            steps_per_chunk = max(1, _NOISE_CHUNK_SIZE // numbers_per_step)
            end_step = min(step + steps_per_chunk, self._steps)
            steps = torch.arange(step, end_step, device=self._keys.device)
            times = waiting_times(self._keys, self._positions + steps[:, None], count)  # [steps, rows, count]
            self._noise_by_step = dict(enumerate(times.unbind(), start=step))
        return self._noise_by_step[step]

    def _probabilities(self, logits: Tensor) -> Tensor:
        """Return the float32 softmax of [rows, width] logits after temperature, top-k and top-p. May overwrite them."""
        settings = self._settings
        logits = logits.float().contiguous()
        if settings.temperature != 1:
            logits = logits.div_(settings.temperature)
        logits = truncate(logits, settings.top_k, settings.top_p)
        # In place, since a CPU takes longer to map this much new memory than to fill it.
        return torch.softmax(logits, -1, out=logits)
