"""95% intervals of an accuracy, and of a difference between two."""

import math
from collections.abc import Sequence
from statistics import fmean, pvariance

_Z = 1.959964  # for 95%


def wilson_interval(share: float, count: int) -> tuple[float, float]:
    """Unlike the normal interval, it stays within 0 and 1, and is not empty at either end.

    Partial credit varies less than 0 and 1 with the same mean do, so its interval errs on the wide side.
    """
    centre = share + _Z**2 / (2 * count)
    half = _Z * math.sqrt(share * (1 - share) / count + _Z**2 / (4 * count**2))
    return max(0.0, (centre - half) / (1 + _Z**2 / count)), min(1.0, (centre + half) / (1 + _Z**2 / count))


def describe_accuracy(scores: Sequence[float]) -> str:
    return describe_share(fmean(scores), len(scores))


def describe_share(share: float, count: int) -> str:
    low, high = wilson_interval(share, count)
    return f"{share:.1%} ({low:.1%} to {high:.1%})"


def paired_lead(first: Sequence[float], second: Sequence[float]) -> tuple[float, float]:
    """The difference in accuracy on the same examples, and its interval's half-width."""
    differences = [float(a) - float(b) for a, b in zip(first, second, strict=True)]
    # One imagined disagreement each way keeps a handful of examples from looking certain.
    return fmean(differences), _Z * math.sqrt(pvariance([*differences, 1, -1]) / len(differences))
