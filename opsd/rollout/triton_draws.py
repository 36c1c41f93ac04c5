"""The Triton implementation of `Draws`, for CUDA. `draws.py` explains the two-stage exponential race.

`weigh_blocks` loads the logits once to find the probability mass of each block of ids, and `race` draws a block and
then an id. The kernels compute the same noise as `waiting_times` in `noise.py`, so a seed draws the same tokens as in
plain torch.

In all kernels, `floors` has each row's lowest logit that top-k and top-p allow, or is None if they allow all. A mass is
an unnormalised probability. With `top_p` alone, `find_nucleus` runs first to compute the floors.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from opsd.config import RolloutSettings
from opsd.rollout.draws import NOT_FINITE, block_size
from opsd.rollout.truncation import top_k_floors

_TILE = 4096  # the number of logits that a program loads at once
_NOT_FINITE = tl.constexpr(NOT_FINITE)
# The maximum of a block whose ids are all suppressed. It is finite, so that their masses are 0 and not NaN.
_LOWEST_MAX = tl.constexpr(-1e30)


class TritonDraws:
    """The implementation of `Draws` in Triton kernels, which compute their noise where they use it."""

    def __init__(self, keys: Tensor, positions: Tensor, steps: int, settings: RolloutSettings) -> None:
        self._keys = keys
        self._positions = positions
        self._settings = settings

    def __call__(self, logits: Tensor, step: int) -> Tensor:
        """Draw [rows] token ids from [rows, width] logits: first a block of ids, and then an id within that block.

        A row whose logits are not finite gets `NOT_FINITE`.
        """
        logits = logits.contiguous()
        num_rows, width = logits.shape
        size = block_size(width)
        num_blocks = triton.cdiv(width, size)
        blocks_per_tile = min(size, max(1, _TILE // size))
        inverse_temperature = 1 / self._settings.temperature

        # Each block's largest logit, and its mass relative to that logit. A row has at most `size` blocks.
        maxes = logits.new_empty(num_rows, size, dtype=torch.float32)
        sums = torch.empty_like(maxes)
        tokens = logits.new_empty(num_rows, dtype=torch.int64)
        with torch.cuda.device_of(logits):
            floors = self._floors(logits, inverse_temperature)
            grid = (num_rows, triton.cdiv(num_blocks, blocks_per_tile))
            weigh_blocks[grid](
                logits, floors, maxes, sums, width, inverse_temperature, BLOCK=size, BLOCKS=blocks_per_tile
            )
            race[(num_rows,)](
                logits,
                floors,
                maxes,
                sums,
                self._keys,
                self._positions,
                tokens,
                step,
                width,
                inverse_temperature,
                BLOCK=size,
            )
        return tokens

    def _floors(self, logits: Tensor, inverse_temperature: float) -> Tensor | None:
        """Return the lowest logit that top-k and top-p keep in each row of [rows, width], or None if both are off."""
        settings = self._settings
        if settings.top_k is not None:
            return top_k_floors(logits, settings.top_k, settings.top_p, settings.temperature)
        if settings.top_p == 1:
            return None
        num_rows, width = logits.shape
        floors = logits.new_empty(num_rows, dtype=torch.float32)
        find_nucleus[(num_rows,)](logits, floors, width, inverse_temperature, settings.top_p, TILE=_TILE, num_warps=8)
        return floors


@triton.jit
def _load_logits(logits: tl.tensor, floors: tl.tensor, ids: tl.tensor, width: tl.tensor) -> tl.tensor:
    """Load the logits of `ids` in this program's row, as float32. Those past its end or below its floor are -inf."""
    row = tl.program_id(0).to(tl.int64)
    values = tl.load(logits + row * width + ids, ids < width, -float("inf")).to(tl.float32)
    if floors is not None:
        values = tl.where(values < tl.load(floors + row), -float("inf"), values)
    return values


@triton.jit
def _waiting_times(key: tl.tensor, position: tl.tensor, indices: tl.tensor) -> tl.tensor:
    """Return a token's exponential random numbers at `indices`, exactly as `noise.waiting_times` computes them.

    Number `n` comes from word `n % 4` of the Philox output for the counter `(n // 4, position, 0, 0)`.
    """
    zeros = tl.zeros_like(indices)
    word0, word1, word2, word3 = tl.philox(key, indices // 4, zeros + position.to(tl.int32), zeros, zeros)
    is_even = indices % 2 == 0
    words = tl.where(indices % 4 < 2, tl.where(is_even, word0, word1), tl.where(is_even, word2, word3))
    uniform = (words.to(tl.float64) + 0.5) * 2.0**-32
    return -tl.log(uniform).to(tl.float32)


@triton.jit
def weigh_blocks(
    logits: tl.tensor,
    floors: tl.tensor,
    maxes: tl.tensor,
    sums: tl.tensor,
    width: tl.tensor,
    inverse_temperature: tl.tensor,
    BLOCK: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:
    """Store each block's largest logit in `maxes`, and its sum of `exp((logit - max) / temperature)` in `sums`.

    A block is `BLOCK` consecutive ids of the [rows, width] logits. Each program handles `BLOCKS` blocks of one row.
    Both outputs are [rows, BLOCK], and `race` draws a block from them.
    """
    blocks = tl.program_id(1) * BLOCKS + tl.arange(0, BLOCKS)
    ids = blocks[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :]  # [BLOCKS, BLOCK]
    values = _load_logits(logits, floors, ids, width)
    block_maxes = tl.maximum(tl.max(values, 1), _LOWEST_MAX)  # [BLOCKS]
    offsets = tl.program_id(0) * BLOCK + blocks
    tl.store(maxes + offsets, block_maxes)
    tl.store(sums + offsets, tl.sum(tl.exp((values - block_maxes[:, None]) * inverse_temperature), 1))


@triton.jit(do_not_specialize=["step"])
def race(
    logits: tl.tensor,
    floors: tl.tensor,
    maxes: tl.tensor,
    sums: tl.tensor,
    keys: tl.tensor,
    positions: tl.tensor,
    tokens: tl.tensor,
    step: tl.tensor,
    width: tl.tensor,
    inverse_temperature: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Draw one row's token and store it in `tokens`: first a block of ids, and then an id within that block.

    Each stage divides the masses by exponential noise and takes the argmax, which samples in proportion to them.
    `maxes` and `sums` come from `weigh_blocks`. A row whose logits are not finite gets `NOT_FINITE`.
    """
    row = tl.program_id(0)
    key = tl.load(keys + row)
    position = tl.load(positions + row) + step
    lanes = tl.arange(0, BLOCK)

    is_block = lanes * BLOCK < width
    block_maxes = tl.load(maxes + row * BLOCK + lanes, is_block, _LOWEST_MAX)
    row_max = tl.max(block_maxes, 0)
    block_sums = tl.load(sums + row * BLOCK + lanes, is_block, 0.0)
    block_masses = block_sums * tl.exp((block_maxes - row_max) * inverse_temperature)
    block = tl.argmax(block_masses / _waiting_times(key, position, BLOCK + lanes), 0)

    block_logits = _load_logits(logits, floors, block * BLOCK + lanes, width)
    masses = tl.exp((block_logits - row_max) * inverse_temperature)
    index_in_block = tl.argmax(masses / _waiting_times(key, position, lanes), 0)
    # A logit that is NaN or +inf makes the total NaN, and a row without any finite logit makes it 0.
    is_valid = tl.sum(block_masses, 0) > 0
    tl.store(tokens + row, tl.where(is_valid, block * BLOCK + index_in_block, _NOT_FINITE).to(tl.int64))


@triton.jit
def find_nucleus(
    logits: tl.tensor,
    floors: tl.tensor,
    width: tl.tensor,
    inverse_temperature: tl.tensor,
    top_p: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    """Store one row's top-p threshold in `floors`: the highest logit such that those at or above it have `top_p` mass.

    It is found by bisection instead of a sort. The bounds snap to logits that occur in the row, so bfloat16 logits take
    about ten iterations.
    """
    lanes = tl.arange(0, TILE)
    lane_maxes = tl.full([TILE], _LOWEST_MAX, tl.float32)
    start = 0
    while start < width:
        lane_maxes = tl.maximum(lane_maxes, _load_logits(logits, None, start + lanes, width))
        start += TILE
    row_max = tl.max(lane_maxes, 0)

    # Ids that are 32 nats below the maximum have no mass that float32 could add to the total.
    total_mass, low, _ = _split_row(
        logits, width, row_max - 32 / inverse_temperature, row_max, inverse_temperature, TILE
    )
    low = tl.minimum(low, row_max)
    high = row_max
    while low < high:
        middle = (low + high) / 2
        middle = tl.where(middle < high, middle, low)  # two neighbouring floats have none between them
        mass_above, next_above, next_below = _split_row(logits, width, middle, row_max, inverse_temperature, TILE)
        is_enough = mass_above >= top_p * total_mass
        low = tl.where(is_enough, next_above, low)
        high = tl.where(is_enough, high, next_below)
    tl.store(floors + tl.program_id(0), low)


@triton.jit
def _split_row(
    logits: tl.tensor,
    width: tl.tensor,
    level: tl.tensor,
    row_max: tl.tensor,
    inverse_temperature: tl.tensor,
    TILE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Split this program's row of logits at `level`, for one iteration of the top-p bisection.

    Returns:
        The mass of the logits above the level, relative to `row_max`; the lowest logit above it; and the highest logit
        at or below it.
    """
    lanes = tl.arange(0, TILE)
    mass = tl.zeros([TILE], tl.float32)
    lowest_above = tl.full([TILE], float("inf"), tl.float32)
    highest_below = tl.full([TILE], -float("inf"), tl.float32)
    start = 0
    while start < width:
        values = _load_logits(logits, None, start + lanes, width)
        is_above = values > level
        mass += tl.where(is_above, tl.exp((values - row_max) * inverse_temperature), 0.0)
        lowest_above = tl.minimum(lowest_above, tl.where(is_above, values, float("inf")))
        highest_below = tl.maximum(highest_below, tl.where(values <= level, values, -float("inf")))
        start += TILE
    return tl.sum(mass, 0), tl.min(lowest_above, 0), tl.max(highest_below, 0)
