"""Narrows the choice of a token to the likeliest ids, by `rollout.top_k` and `rollout.top_p`. Ties all stay."""

import torch
from torch import Tensor
from torch.nn.functional import pad

# `_nucleus` ranks logits by their distance from the largest, as a number of two digits that spans 32 nats. Its unit,
# 5e-7, is about a float32 logit's own rounding.
_DIGIT_BITS = 13
_BASE = 1 << _DIGIT_BITS
_UNITS_A_NAT = 1 << 21


def truncate(logits: Tensor, top_k: int | None, top_p: float) -> Tensor:
    """Keep the likeliest `top_k` logits, and of those the fewest that hold `top_p` of their mass."""
    if top_k is not None:
        return logits.masked_fill(logits < top_k_floors(logits, top_k, top_p), -torch.inf)
    if top_p < 1:
        return _nucleus(logits, top_p)
    return logits


def top_k_floors(logits: Tensor, top_k: int, top_p: float, temperature: float = 1.0) -> Tensor:
    """Return each row's lowest logit that is kept, as [rows, 1] in float32."""
    ranked = logits.topk(min(top_k, logits.shape[1])).values.float()
    if top_p < 1:
        shares = (ranked / temperature).softmax(-1)
        ranked = ranked.masked_fill(shares.cumsum(-1) - shares >= top_p, torch.inf)
    return ranked.amin(-1, keepdim=True)


def _nucleus(logits: Tensor, top_p: float) -> Tensor:
    """Find the last rank that is kept by a histogram for each digit, which spares a sort of the whole vocabulary."""
    gaps = (logits.amax(-1, keepdim=True) - logits).nan_to_num_(nan=0)
    # Float32 cannot hold the last rank, so it is clamped to twice.
    ranks = gaps.mul(_UNITS_A_NAT).clamp_(max=_BASE**2).long().clamp_(max=_BASE**2 - 1)
    masses = gaps.neg_().exp_().double()

    high_digits = ranks >> _DIGIT_BITS
    high_digit, still_wanted = _crossing(high_digits, masses, top_p * masses.sum(-1, keepdim=True))
    low_digit, _ = _crossing(ranks & (_BASE - 1), masses.mul_(high_digits == high_digit), still_wanted)
    return logits.masked_fill(ranks > high_digit * _BASE + low_digit, -torch.inf)


def _crossing(digits: Tensor, masses: Tensor, wanted: Tensor) -> tuple[Tensor, Tensor]:
    """Return the digit at which the mass reaches `wanted`, and how much of that is left for the digit itself."""
    histogram = masses.new_zeros(len(masses), _BASE).scatter_add_(1, digits, masses)
    totals = pad(histogram.cumsum(-1), (1, 0))
    digit = (totals[:, 1:-1] < wanted).sum(-1, keepdim=True)
    return digit, wanted - totals.gather(1, digit)
