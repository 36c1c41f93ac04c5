"""The randomness of sampling, which is a function of a sample's seed and of a token's position in the sample.

It comes from Philox4x32-10 (Salmon et al., "Parallel random numbers: as easy as 1, 2, 3"). That generator has no state:
it scrambles a counter under a key. So any device can compute any token's noise, in any order and in any batch.
"""

import hashlib
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from opsd.rollout.transfer import send

_ROUNDS = 10
_MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
_KEY_INCREMENTS = (0x9E3779B9, 0xBB67AE85)
_WORD = 0xFFFFFFFF


def sample_seed(seed: int, step: int, example_id: str | int, repeat: int, sample: int) -> int:
    """Derive one sample's seed. `repeat` counts the step's earlier examples with the same id."""
    return int.from_bytes(hashlib.sha256(repr((seed, step, example_id, repeat, sample)).encode()).digest()[:16])


def turn_seed(seed: int, turn: int) -> int:
    """Derive the seed of an episode's turn, counted from 0. The first has the sample's own."""
    return seed if turn == 0 else int.from_bytes(hashlib.sha256(repr((seed, turn)).encode()).digest()[:16])


def philox_keys(seeds: Sequence[int]) -> np.ndarray:
    """Fold each seed's 128 bits into the 64 of a key. The keys are signed, since torch computes with no others."""
    return np.array([(seed ^ (seed >> 64)) % 2**64 for seed in map(int, seeds)], dtype=np.uint64).view(np.int64)


def waiting_times(keys: Tensor, positions: Tensor, count: int) -> Tensor:
    """Return [..., count] standard exponential numbers in float32, for keys and positions that broadcast together.

    Number `n` comes from word `n % 4` of the counter `(n // 4, position, 0, 0)`.
    """
    quads = torch.arange((count + 3) // 4, device=keys.device)
    zero = quads.new_zeros(())
    words = philox(keys[..., None], (quads, positions[..., None], zero, zero))
    # In float32, the largest words would round to 1, and their waiting times to 0.
    uniform = words.flatten(-2)[..., :count].double().add_(0.5).mul_(2**-32)
    return uniform.log_().neg_().float()


def philox(keys: Tensor, counter: Sequence[Tensor]) -> Tensor:
    """Return the [..., 4] words that 64-bit keys make of a counter's four words. All are int64, and broadcast together.

    A round treats words 0 and 2 alike, and words 1 and 3, so each pair is one tensor. That halves the operations.
    """
    _, first, second, third, fourth = torch.broadcast_tensors(keys, *counter)
    multiplied = torch.stack([first, third])
    carried = torch.stack([second, fourth])

    pair_shape = (2,) + (1,) * first.ndim
    multipliers = send(_MULTIPLIERS, keys.device).view(pair_shape)
    increments = send(_KEY_INCREMENTS, keys.device).view(pair_shape)
    round_key = torch.stack([keys, keys >> 32], dim=-1).bitwise_and_(_WORD)
    round_key = round_key[(None,) * (first.ndim - keys.ndim)].movedim(-1, 0)

    for _ in range(_ROUNDS):
        # A product can wrap into the sign bit, which leaves its 64 bits right. Bits above a word are cleared later.
        products = (multiplied * multipliers).flip(0)
        multiplied = (products >> 32).bitwise_xor_(carried).bitwise_xor_(round_key).bitwise_and_(_WORD)
        carried = products
        round_key = round_key + increments
    carried = carried & _WORD
    return torch.stack([multiplied[0], carried[0], multiplied[1], carried[1]], dim=-1)
