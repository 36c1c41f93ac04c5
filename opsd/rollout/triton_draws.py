"""`Draws` for CUDA, in Triton. One kernel reads the logits once to weigh each block, and another runs the two races.

The noise is computed where it is used. It is that of `waiting_times`, so a seed draws the same ids as in plain torch.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from opsd.config import RolloutSettings
from opsd.rollout.draws import NOT_FINITE, block_size
from opsd.rollout.truncation import top_k_floors

_TILE = 4096  # the logits that a program reads at once
_NOT_FINITE = tl.constexpr(NOT_FINITE)
# The peak of a block whose ids are all barred. It is finite, so that their masses are 0 and not NaN.
_LOWEST_PEAK = tl.constexpr(-1e30)


class TritonDraws:
    def __init__(self, keys: Tensor, positions: Tensor, steps: int, settings: RolloutSettings) -> None:
        self._keys = keys
        self._positions = positions
        self._settings = settings

    def __call__(self, logits: Tensor, step: int) -> Tensor:
        logits = logits.contiguous()
        rows, width = logits.shape
        size = block_size(width)
        block_count = triton.cdiv(width, size)
        blocks_a_tile = min(size, max(1, _TILE // size))
        coldness = 1 / self._settings.temperature

        # For each block, its largest logit, and its mass in units of that id's. A row has at most `size` blocks.
        peaks = logits.new_empty(rows, size, dtype=torch.float32)
        sums = torch.empty_like(peaks)
        tokens = logits.new_empty(rows, dtype=torch.int64)
        with torch.cuda.device_of(logits):
            floors = self._floors(logits, coldness)
            grid = rows, triton.cdiv(block_count, blocks_a_tile)
            weigh_blocks[grid](logits, floors, peaks, sums, width, coldness, BLOCK=size, BLOCKS=blocks_a_tile)
            race[(rows,)](
                logits, floors, peaks, sums, self._keys, self._positions, tokens, step, width, coldness, BLOCK=size
            )
        return tokens

    def _floors(self, logits: Tensor, coldness: float) -> Tensor | None:
        """Return each row's lowest logit that may be drawn, or None where any may."""
        settings = self._settings
        if settings.top_k is not None:
            return top_k_floors(logits, settings.top_k, settings.top_p, settings.temperature)
        if settings.top_p == 1:
            return None
        rows, width = logits.shape
        floors = logits.new_empty(rows, dtype=torch.float32)
        find_nucleus[(rows,)](logits, floors, width, coldness, settings.top_p, TILE=_TILE, num_warps=8)
        return floors


@triton.jit
def _load_logits(logits: tl.tensor, floors: tl.tensor, ids: tl.tensor, width: tl.tensor) -> tl.tensor:
    """Load logits of the program's row in float32. Those past its end or below its floor are -inf."""
    row = tl.program_id(0).to(tl.int64)
    values = tl.load(logits + row * width + ids, ids < width, -float("inf")).to(tl.float32)
    if floors is not None:
        values = tl.where(values < tl.load(floors + row), -float("inf"), values)
    return values


@triton.jit
def _waiting_times(key: tl.tensor, position: tl.tensor, numbers: tl.tensor) -> tl.tensor:
    zeros = tl.zeros_like(numbers)
    first, second, third, fourth = tl.philox(key, numbers // 4, zeros + position.to(tl.int32), zeros, zeros)
    is_even = numbers % 2 == 0
    words = tl.where(numbers % 4 < 2, tl.where(is_even, first, second), tl.where(is_even, third, fourth))
    uniform = (words.to(tl.float64) + 0.5) * 2.0**-32
    return -tl.log(uniform).to(tl.float32)


@triton.jit
def weigh_blocks(
    logits: tl.tensor,
    floors: tl.tensor,
    peaks: tl.tensor,
    sums: tl.tensor,
    width: tl.tensor,
    coldness: tl.tensor,
    BLOCK: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:
    """Find the peak and the sum of `BLOCKS` of one row's blocks."""
    blocks = tl.program_id(1) * BLOCKS + tl.arange(0, BLOCKS)
    values = _load_logits(logits, floors, blocks[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :], width)
    peak = tl.maximum(tl.max(values, 1), _LOWEST_PEAK)
    results = tl.program_id(0) * BLOCK + blocks
    tl.store(peaks + results, peak)
    tl.store(sums + results, tl.sum(tl.exp((values - peak[:, None]) * coldness), 1))


@triton.jit(do_not_specialize=["step"])
def race(
    logits: tl.tensor,
    floors: tl.tensor,
    peaks: tl.tensor,
    sums: tl.tensor,
    keys: tl.tensor,
    positions: tl.tensor,
    tokens: tl.tensor,
    step: tl.tensor,
    width: tl.tensor,
    coldness: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Draw one row's block, and then an id of that block."""
    row = tl.program_id(0)
    key = tl.load(keys + row)
    position = tl.load(positions + row) + step
    lanes = tl.arange(0, BLOCK)

    is_block = lanes * BLOCK < width
    block_peaks = tl.load(peaks + row * BLOCK + lanes, is_block, _LOWEST_PEAK)
    best = tl.max(block_peaks, 0)
    block_masses = tl.load(sums + row * BLOCK + lanes, is_block, 0.0) * tl.exp((block_peaks - best) * coldness)
    block = tl.argmax(block_masses / _waiting_times(key, position, BLOCK + lanes), 0)

    masses = tl.exp((_load_logits(logits, floors, block * BLOCK + lanes, width) - best) * coldness)
    place = tl.argmax(masses / _waiting_times(key, position, lanes), 0)
    # A logit that is NaN or +inf makes the total NaN, and a row without any finite logit makes it 0.
    is_sound = tl.sum(block_masses, 0) > 0
    tl.store(tokens + row, tl.where(is_sound, block * BLOCK + place, _NOT_FINITE).to(tl.int64))


@triton.jit
def find_nucleus(
    logits: tl.tensor, floors: tl.tensor, width: tl.tensor, coldness: tl.tensor, top_p: tl.tensor, TILE: tl.constexpr
) -> None:
    """Find one row's highest logit that holds `top_p` of the mass, together with all that are as high.

    It is a bisection whose bounds move on to logits that occur, so it takes about ten passes over bfloat16.
    """
    lanes = tl.arange(0, TILE)
    highest = tl.full([TILE], _LOWEST_PEAK, tl.float32)
    start = 0
    while start < width:
        highest = tl.maximum(highest, _load_logits(logits, None, start + lanes, width))
        start += TILE
    best = tl.max(highest, 0)

    # Ids that are 32 nats below the best have no mass that float32 could add to the total.
    total, low, _ = _split_row(logits, width, best - 32 / coldness, best, coldness, TILE)
    low = tl.minimum(low, best)
    high = best
    while low < high:
        middle = (low + high) / 2
        middle = tl.where(middle < high, middle, low)  # two neighbouring numbers have none between them
        mass_above, next_above, next_below = _split_row(logits, width, middle, best, coldness, TILE)
        is_enough = mass_above >= top_p * total
        low = tl.where(is_enough, next_above, low)
        high = tl.where(is_enough, high, next_below)
    tl.store(floors + tl.program_id(0), low)


@triton.jit
def _split_row(
    logits: tl.tensor, width: tl.tensor, level: tl.tensor, best: tl.tensor, coldness: tl.tensor, TILE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return the mass of a row's logits above a level, the lowest of those logits, and the highest of the others."""
    lanes = tl.arange(0, TILE)
    mass = tl.zeros([TILE], tl.float32)
    above = tl.full([TILE], float("inf"), tl.float32)
    below = tl.full([TILE], -float("inf"), tl.float32)
    start = 0
    while start < width:
        values = _load_logits(logits, None, start + lanes, width)
        is_above = values > level
        mass += tl.where(is_above, tl.exp((values - best) * coldness), 0.0)
        above = tl.minimum(above, tl.where(is_above, values, float("inf")))
        below = tl.maximum(below, tl.where(values <= level, values, -float("inf")))
        start += TILE
    return tl.sum(mass, 0), tl.min(above, 0), tl.max(below, 0)
