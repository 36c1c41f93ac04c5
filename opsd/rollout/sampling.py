"""Chooses next tokens so that a sample depends on its own seed, and not on its batch, rank or device."""

import hashlib
import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from opsd.rollout.transfer import send

# `_nucleus` ranks logits by their distance from the largest, as a number of two digits that spans 32 nats. Its unit,
# 5e-7, is about a float32 logit's own rounding.
_DIGIT_BITS, _UNITS_A_NAT = 13, 1 << 21


def sample_seed(seed: int, step: int, example_id: str | int, repeat: int, sample: int) -> int:
    """`repeat` counts the step's earlier examples with the same id."""
    return int.from_bytes(hashlib.sha256(repr((seed, step, example_id, repeat, sample)).encode()).digest()[:16])


def truncate(logits: Tensor, top_k: int | None, top_p: float) -> Tensor:
    """Keeps the likeliest `top_k`, and of those the fewest that hold `top_p` of their mass. Ties all stay."""
    if top_k is None:
        return logits if top_p == 1 else _nucleus(logits, top_p)
    ranked = logits.topk(min(top_k, logits.shape[1])).values
    if top_p < 1:
        shares = ranked.softmax(-1)
        ranked = ranked.masked_fill(shares.cumsum(-1) - shares >= top_p, torch.inf)
    return logits.masked_fill(logits < ranked.amin(-1, keepdim=True), -torch.inf)


def _nucleus(logits: Tensor, top_p: float) -> Tensor:
    """Finds the last rank that is kept by a histogram for each digit, which spares a sort of the whole vocabulary."""
    base, gaps = 1 << _DIGIT_BITS, (logits.amax(-1, keepdim=True) - logits).nan_to_num_(nan=0)
    ranks = gaps.mul(_UNITS_A_NAT).clamp_(max=base**2).long().clamp_(max=base**2 - 1)  # which float32 cannot hold
    masses = gaps.neg_().exp_().double()

    def crossing(digits: Tensor, masses: Tensor, wanted: Tensor) -> tuple[Tensor, Tensor]:
        """The digit at which the mass reaches `wanted`, and how much of that is left for the digit itself."""
        totals = pad(masses.new_zeros(len(masses), base).scatter_add_(1, digits, masses).cumsum(-1), (1, 0))
        digit = (totals[:, 1:-1] < wanted).sum(-1, keepdim=True)
        return digit, wanted - totals.gather(1, digit)

    high = ranks >> _DIGIT_BITS
    first, rest = crossing(high, masses, top_p * masses.sum(-1, keepdim=True))
    second, _ = crossing(ranks & (base - 1), masses.mul_(high == first), rest)
    return logits.masked_fill(ranks > first * base + second, -torch.inf)


def draw_tokens(logits: Tensor, generators: Sequence[np.random.Generator]) -> Tensor:
    """One id a row from softmax(logits), by the Gumbel-max trick: first a block of ids, then an id in the block.

    Two levels need 2 * sqrt(vocabulary) random numbers a token, few enough to draw on the host. Unlike a search of
    the cumulative sum, the choice seldom changes when the logits are rounded differently.

    A row's largest logit must be near 0, so that its exponentials are finite.
    """
    rows, width = logits.shape
    side = math.isqrt(width - 1) + 1
    uniform = np.empty((rows, 2, side))
    for generator, own in zip(generators, uniform, strict=True):
        generator.random(out=own)
    # Gumbel noise, with the logarithms left to the device.
    noise = send(1 - uniform, logits.device).log_().neg_().clamp_(min=1e-300).log_().neg_().to(logits.dtype)
    blocks = pad(logits, (0, side * side - width), value=-torch.inf).view(rows, side, side)
    block = (blocks.exp().sum(-1).log_() + noise[:, 0]).argmax(-1)
    chosen = blocks.take_along_dim(block[:, None, None], dim=1)[:, 0]
    return block * side + (chosen + noise[:, 1]).argmax(-1)
