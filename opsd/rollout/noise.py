"""The random numbers of sampling, which depend only on a sample's seed and on a token's position in the sample.

They come from Philox4x32-10 (Salmon et al., "Parallel random numbers: as easy as 1, 2, 3"). That generator has no
state: it scrambles a counter under a key. So any device can compute any token's noise, in any order and in any batch.
"""

import hashlib
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from opsd.rollout.transfer import send

# The constants of Philox4x32-10.
_ROUNDS = 10
_MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
_KEY_INCREMENTS = (0x9E3779B9, 0xBB67AE85)
_WORD_MASK = 0xFFFFFFFF


def sample_seed(seed: int, step: int, example_id: str | int, repeat: int, sample: int) -> int:
    """Derive the 128-bit seed of one sample, which does not depend on the rank or batch that it is sampled in.

    Args:
        seed: The run's seed.
        step: The training step.
        example_id: The id of the example whose prompt is completed.
        repeat: The number of earlier examples in this step that have the same id.
        sample: The sample's index in its group.
    """
    return _hash_to_seed((seed, step, example_id, repeat, sample))


def turn_seed(seed: int, turn: int) -> int:
    """Derive the seed of an episode's turn from the episode's seed. Turn 0 uses the episode's seed unchanged."""
    if turn == 0:
        return seed
    return _hash_to_seed((seed, turn))


def _hash_to_seed(values: tuple[str | int, ...]) -> int:
    """Hash a tuple to a 128-bit integer that is the same in every process."""
    digest = hashlib.sha256(repr(values).encode()).digest()
    return int.from_bytes(digest[:16])


def philox_keys(seeds: Sequence[int]) -> np.ndarray:
    """Fold each 128-bit seed into a 64-bit key for the Philox generator, by XOR of its two halves.

    The keys are returned as int64, since torch has no arithmetic for uint64.
    """
    keys = [(seed ^ (seed >> 64)) % 2**64 for seed in map(int, seeds)]
    return np.array(keys, dtype=np.uint64).view(np.int64)


def waiting_times(keys: Tensor, positions: Tensor, count: int) -> Tensor:
    """Return `count` standard exponential random numbers for each pair of a sample's key and a token's position.

    Number `n` comes from word `n % 4` of the Philox output for the counter `(n // 4, position, 0, 0)`.

    Args:
        keys: [...] Philox keys.
        positions: [...] token positions, which broadcast with `keys`.
        count: The numbers per pair.

    Returns:
        A [..., count] tensor in float32.
    """
    counters = torch.arange((count + 3) // 4, device=keys.device)  # each gives four words
    zero = counters.new_zeros(())
    words = philox(keys[..., None], (counters, positions[..., None], zero, zero))  # [..., counters, 4]
    # This needs float64: in float32 the largest words would round to 1, and their waiting times to 0.
    uniform = words.flatten(-2)[..., :count].double().add_(0.5).mul_(2**-32)  # [..., count]
    return uniform.log_().neg_().float()


def philox(keys: Tensor, counter: Sequence[Tensor]) -> Tensor:
    """Run the Philox4x32-10 generator, which maps a key and a counter to four random 32-bit words.

    Args:
        keys: [...] 64-bit keys, as int64.
        counter: Four [...] tensors of 32-bit words, as int64, which broadcast with `keys`.

    Returns:
        The [..., 4] random words, as int64.
    """
    # A round treats words 0 and 2 alike, and words 1 and 3. Stacking each pair halves the number of operations.
    _, word0, word1, word2, word3 = torch.broadcast_tensors(keys, *counter)
    even_words = torch.stack([word0, word2])  # [2, ...]
    odd_words = torch.stack([word1, word3])  # [2, ...]

    pair_shape = (2,) + (1,) * word0.ndim
    multipliers = send(_MULTIPLIERS, keys.device).view(pair_shape)
    increments = send(_KEY_INCREMENTS, keys.device).view(pair_shape)
    round_key = torch.stack([keys, keys >> 32], dim=-1).bitwise_and_(_WORD_MASK)  # [..., 2]: the low and high halves
    missing_axes = (None,) * (word0.ndim - keys.ndim)
    round_key = round_key[missing_axes].movedim(-1, 0)  # [2, ...]

    for _ in range(_ROUNDS):
        # A product can wrap into the sign bit, which leaves its 64 bits right. Bits above a word are cleared later.
        products = (even_words * multipliers).flip(0)
        even_words = (products >> 32).bitwise_xor_(odd_words).bitwise_xor_(round_key).bitwise_and_(_WORD_MASK)
        odd_words = products
        round_key = round_key + increments
    odd_words = odd_words & _WORD_MASK
    return torch.stack([even_words[0], odd_words[0], even_words[1], odd_words[1]], dim=-1)
