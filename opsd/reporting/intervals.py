"""95% intervals of an accuracy, and of a difference between two accuracies or two means over tokens."""

import math
from collections.abc import Sequence
from statistics import fmean, pvariance
from typing import NamedTuple

_Z = 1.959964  # for 95%
FEWEST_REPLIES = 3  # that give an interval of a mean over tokens


class TokenSum(NamedTuple):
    """A figure's sum over the tokens of one reply, and their number."""

    total: float
    tokens: float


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


def token_mean(replies: Sequence[TokenSum]) -> float:
    """Return the mean over all tokens, in which a long reply counts for more than a short one."""
    return sum(reply.total for reply in replies) / sum(reply.tokens for reply in replies)


def paired_token_lead(first: Sequence[TokenSum], second: Sequence[TokenSum]) -> tuple[float, float | None]:
    """Return the difference of two means over tokens on the same questions, and its interval's half-width.

    A reply's tokens are not independent, and each mean is a ratio of two sums. So the error is the jackknife's, which
    leaves out one question at a time.
    """
    lead = token_mean(first) - token_mean(second)
    count = len(first)
    if count < FEWEST_REPLIES:
        return lead, None
    leads = [a - b for a, b in zip(_means_leaving_one_out(first), _means_leaving_one_out(second), strict=True)]
    return lead, t_quantile(count - 1) * math.sqrt((count - 1) * pvariance(leads))


def t_quantile(degrees: int) -> float:
    """Return the 97.5% point of Student's t by its Cornish-Fisher series, which is within 1% from 2 degrees up."""
    terms = (
        _Z,
        (_Z**3 + _Z) / 4,
        (5 * _Z**5 + 16 * _Z**3 + 3 * _Z) / 96,
        (3 * _Z**7 + 19 * _Z**5 + 17 * _Z**3 - 15 * _Z) / 384,
        (79 * _Z**9 + 776 * _Z**7 + 1482 * _Z**5 - 1920 * _Z**3 - 945 * _Z) / 92160,
    )
    return sum(term / degrees**power for power, term in enumerate(terms))


def _means_leaving_one_out(replies: Sequence[TokenSum]) -> list[float]:
    total = sum(reply.total for reply in replies)
    tokens = sum(reply.tokens for reply in replies)
    return [(total - reply.total) / (tokens - reply.tokens) for reply in replies]
