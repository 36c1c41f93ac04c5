"""Top-k and top-p (nucleus) filtering of logits. Tokens that tie at the threshold are all kept."""

import torch
from torch import Tensor
from torch.nn.functional import pad

# `_filter_top_p` quantises each logit's distance from its row's maximum to a two-digit number in base `_BASE`, which
# spans 32 nats. Its unit of 5e-7 is about the rounding error of a float32 logit.
_DIGIT_BITS = 13
_BASE = 1 << _DIGIT_BITS
_UNITS_PER_NAT = 1 << 21


def truncate(logits: Tensor, top_k: int | None, top_p: float) -> Tensor:
    """Apply top-k and then top-p filtering to [rows, vocab] logits, by setting those that are dropped to -inf."""
    if top_k is not None:
        return logits.masked_fill(logits < top_k_floors(logits, top_k, top_p), -torch.inf)
    if top_p < 1:
        return _filter_top_p(logits, top_p)
    return logits


def top_k_floors(logits: Tensor, top_k: int, top_p: float, temperature: float = 1.0) -> Tensor:
    """Return the lowest logit that survives top-k and then top-p filtering, in each row of [rows, vocab] logits.

    The result is [rows, 1] in float32. `temperature` scales the probabilities that top-p adds up, but not the result.
    """
    top_logits = logits.topk(min(top_k, logits.shape[1])).values.float()  # [rows, k], descending
    if top_p < 1:
        probabilities = (top_logits / temperature).softmax(-1)
        is_outside_nucleus = probabilities.cumsum(-1) - probabilities >= top_p
        top_logits = top_logits.masked_fill(is_outside_nucleus, torch.inf)
    return top_logits.amin(-1, keepdim=True)


def _filter_top_p(logits: Tensor, top_p: float) -> Tensor:
    """Set to -inf all of [rows, vocab] logits but the fewest largest ones whose probability adds up to `top_p`.

    This is a radix selection, which avoids sorting the vocabulary. Each logit's distance from the maximum is quantised
    to two digits. One histogram finds the high digit of the cutoff, and a second one its low digit.
    """
    gaps = (logits.amax(-1, keepdim=True) - logits).nan_to_num_(nan=0)  # [rows, vocab]
    # Float32 cannot represent the largest level, so the clamp is repeated on the integers.
    levels = gaps.mul(_UNITS_PER_NAT).clamp_(max=_BASE**2).long().clamp_(max=_BASE**2 - 1)  # [rows, vocab]
    masses = gaps.neg_().exp_().double()  # [rows, vocab]: unnormalised probabilities

    high_digits = levels >> _DIGIT_BITS
    target_mass = top_p * masses.sum(-1, keepdim=True)  # [rows, 1]
    high_cutoff, remaining_mass = _find_cutoff_digit(high_digits, masses, target_mass)

    low_digits = levels & (_BASE - 1)
    # Only the tokens that share the cutoff's high digit count towards its low digit.
    masses.mul_(high_digits == high_cutoff)
    low_cutoff, _ = _find_cutoff_digit(low_digits, masses, remaining_mass)
    del low_digits  # it is twice the size of the logits

    cutoff = high_cutoff * _BASE + low_cutoff  # [rows, 1]
    return logits.masked_fill(levels > cutoff, -torch.inf)


def _find_cutoff_digit(digits: Tensor, masses: Tensor, target_mass: Tensor) -> tuple[Tensor, Tensor]:
    """Find, for each row, the smallest digit at which the cumulative mass of the tokens reaches `target_mass`.

    Args:
        digits: [rows, vocab] histogram bin of each token, below `_BASE`.
        masses: [rows, vocab] unnormalised probability of each token.
        target_mass: [rows, 1] mass to reach.

    Returns:
        The [rows, 1] digit, and the [rows, 1] part of `target_mass` that the smaller digits leave uncovered.
    """
    histogram = masses.new_zeros(len(masses), _BASE).scatter_add_(1, digits, masses)  # [rows, base]
    mass_before = pad(histogram.cumsum(-1), (1, 0))  # [rows, base + 1]
    digit = (mass_before[:, 1:-1] < target_mass).sum(-1, keepdim=True)
    return digit, target_mass - mass_before.gather(1, digit)
