"""A naive draw of one token, in Python's integers and float64, and checks of any `Draws` against it."""

import math
import random

import torch

from opsd.config import RolloutSettings
from opsd.rollout.draws import NOT_FINITE
from opsd.rollout.noise import philox_keys

DRAW_SETTINGS = [{}, {"temperature": 0.6, "top_p": 0.7}, {"temperature": 1.5, "top_k": 4, "top_p": 0.8}]


def naive_philox(key, counter):
    key_low = key % 2**32
    key_high = key // 2**32 % 2**32
    for _ in range(10):
        first_high, first_low = divmod(0xD2511F53 * counter[0], 2**32)
        third_high, third_low = divmod(0xCD9E8D57 * counter[2], 2**32)
        counter = [third_high ^ counter[1] ^ key_low, third_low, first_high ^ counter[3] ^ key_high, first_low]
        key_low = (key_low + 0x9E3779B9) % 2**32
        key_high = (key_high + 0xBB67AE85) % 2**32
    return counter


def naive_waiting_times(seed, position, count):
    key = (seed // 2**64) ^ (seed % 2**64)
    words = [word for quad in range(math.ceil(count / 4)) for word in naive_philox(key, [quad, position, 0, 0])]
    return torch.tensor([-math.log((word + 0.5) / 2**32) for word in words[:count]], dtype=torch.float64)


def naive_floor(logits, top_k=None, top_p=1.0):
    """Return the lowest logit that is kept, by a sort."""
    ranked = logits.double().sort(descending=True).values[:top_k]
    if top_p == 1:
        return ranked[-1]
    return ranked[(ranked.softmax(0).cumsum(0) < top_p).sum()]


def naive_draw(logits, seed, position, temperature=1.0, top_k=None, top_p=1.0):
    logits = logits.double().cpu() / temperature
    masses = logits.masked_fill(logits < naive_floor(logits, top_k, top_p), -torch.inf).softmax(0)
    size = 16
    while size * size < len(masses):
        size *= 2
    blocks = masses.split(size)
    times = naive_waiting_times(seed, position, size + len(blocks))
    winner = int((torch.stack([block.sum() for block in blocks]) / times[size:]).argmax())
    return winner * size + int((blocks[winner] / times[: len(blocks[winner])]).argmax())


def draw(draws, logits, seeds, positions, step=0, **settings):
    """Draw a token for each row with a class of `Draws`, and leave the logits as they are."""
    keys = torch.from_numpy(philox_keys(seeds)).to(logits.device)
    positions = torch.tensor(positions, device=logits.device)
    return draws(keys, positions, step + 1, RolloutSettings(**settings))(logits.clone(), step)


def assert_draws_as_the_naive_race_does(draws, device, dtype, width, settings, rows=12):
    rng = random.Random(0)
    seeds = [rng.getrandbits(128) for _ in range(rows)]
    positions = [rng.randrange(100_000) for _ in range(rows)]
    logits = 2 * torch.randn(rows, width, generator=torch.Generator().manual_seed(0))
    logits[0, : width // 2] = -torch.inf  # whole blocks are barred
    logits[1] += 200  # the exponentials of these would overflow
    logits[2, -1] = 20  # the last block is short
    logits = logits.to(device, dtype)
    expected = [naive_draw(logits[row], seeds[row], positions[row] + 5, **settings) for row in range(rows)]
    assert draw(draws, logits, seeds, positions, step=5, **settings).tolist() == expected


def assert_broken_rows_are_marked(draws, device, dtype):
    logits = torch.zeros(4, 40, device=device, dtype=dtype)
    logits[0, 33] = torch.nan
    logits[1, 2] = torch.inf
    logits[2] = -torch.inf
    logits[3, 17] = 50
    for settings in DRAW_SETTINGS:
        assert draw(draws, logits, range(4), [0] * 4, **settings).tolist() == [NOT_FINITE] * 3 + [17]


def assert_triton_finds_the_nucleus(device, dtype, width):
    from opsd.rollout.triton_draws import find_nucleus

    logits = torch.randn(4, width, generator=torch.Generator().manual_seed(0)) * torch.tensor([[0.01], [1], [8], [0]])
    logits[1] = logits[1].bfloat16()  # many ties
    logits[2, ::2] = -torch.inf
    logits = logits.to(device, dtype)
    floors = torch.empty(4, device=device)
    for top_p in (1e-9, 0.3, 0.95, 0.999):
        with torch.cuda.device_of(logits):
            find_nucleus[(4,)](logits, floors, width, 2.0, top_p, TILE=512)
        for row, floor in zip(logits, floors, strict=True):
            # The kernel sums in float32, so the share that it keeps is right to about six digits.
            lowest = naive_floor(2 * row, top_p=top_p * (1 + 1e-5))
            highest = naive_floor(2 * row, top_p=top_p * (1 - 1e-5))
            assert lowest <= 2 * floor <= highest
