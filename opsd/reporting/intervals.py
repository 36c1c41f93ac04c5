"""95% confidence intervals for an accuracy, and for paired differences in accuracy or in a mean over tokens."""

import math
from collections.abc import Sequence
from statistics import fmean, pvariance
from typing import NamedTuple

_Z = 1.959964  # the normal quantile for a two-sided 95% interval
MIN_REPLIES = 3  # with fewer replies, a mean over tokens gets no interval


class TokenSum(NamedTuple):
    """The sum of a per-token value over one reply, and the number of tokens in that reply."""

    total: float
    tokens: float


def wilson_interval(share: float, count: int) -> tuple[float, float]:
    """Return the 95% Wilson interval of a proportion, `share`, measured on `count` questions.

    Unlike the normal interval, it stays within 0 and 1, and is not empty at either end. Partial credit varies less than
    scores of 0 and 1 with the same mean, so for it the interval errs on the wide side.
    """
    centre = share + _Z**2 / (2 * count)
    half_width = _Z * math.sqrt(share * (1 - share) / count + _Z**2 / (4 * count**2))
    denominator = 1 + _Z**2 / count
    low = (centre - half_width) / denominator
    high = (centre + half_width) / denominator
    return max(0.0, low), min(1.0, high)


def describe_accuracy(scores: Sequence[float]) -> str:
    """Format the mean of per-question scores with its 95% interval, as in `50.0% (40.4% to 59.6%)`."""
    return describe_share(fmean(scores), len(scores))


def describe_share(share: float, count: int) -> str:
    """Format a proportion of `count` questions with its 95% interval, as in `50.0% (40.4% to 59.6%)`."""
    low, high = wilson_interval(share, count)
    return f"{share:.1%} ({low:.1%} to {high:.1%})"


def paired_lead(first: Sequence[float], second: Sequence[float]) -> tuple[float, float]:
    """Return the mean of `first - second` over paired scores, and the half-width of its 95% interval."""
    differences = [
        float(first_score) - float(second_score) for first_score, second_score in zip(first, second, strict=True)
    ]
    lead = fmean(differences)
    # One imagined disagreement in each direction keeps a handful of examples from looking certain.
    variance = pvariance([*differences, 1, -1])
    return lead, _Z * math.sqrt(variance / len(differences))


def token_mean(replies: Sequence[TokenSum]) -> float:
    """Return the mean over all tokens, in which a long reply counts for more than a short one."""
    return sum(reply.total for reply in replies) / sum(reply.tokens for reply in replies)


def paired_token_lead(first: Sequence[TokenSum], second: Sequence[TokenSum]) -> tuple[float, float | None]:
    """Return the difference of two means over tokens on the same questions, and its 95% interval's half-width.

    A reply's tokens are not independent, and each mean is a ratio of two sums. So the error is estimated by the
    jackknife, which leaves out one question at a time. The half-width is None if there are too few questions.
    """
    lead = token_mean(first) - token_mean(second)
    count = len(first)
    if count < MIN_REPLIES:
        return lead, None

    mean_pairs = zip(_means_leaving_one_out(first), _means_leaving_one_out(second), strict=True)
    jackknife_leads = [first_mean - second_mean for first_mean, second_mean in mean_pairs]
    standard_error = math.sqrt((count - 1) * pvariance(jackknife_leads))
    return lead, t_quantile(count - 1) * standard_error


def t_quantile(degrees: int) -> float:
    """Return the 97.5% quantile of Student's t distribution with this many degrees of freedom.

    It uses the Cornish-Fisher series, which is within 1% from 2 degrees up.
    """
    terms = (
        _Z,
        (_Z**3 + _Z) / 4,
        (5 * _Z**5 + 16 * _Z**3 + 3 * _Z) / 96,
        (3 * _Z**7 + 19 * _Z**5 + 17 * _Z**3 - 15 * _Z) / 384,
        (79 * _Z**9 + 776 * _Z**7 + 1482 * _Z**5 - 1920 * _Z**3 - 945 * _Z) / 92160,
    )
    return sum(term / degrees**power for power, term in enumerate(terms))


def _means_leaving_one_out(replies: Sequence[TokenSum]) -> list[float]:
    """Return, for each reply, the mean over the tokens of all the other replies."""
    total = sum(reply.total for reply in replies)
    tokens = sum(reply.tokens for reply in replies)
    return [(total - reply.total) / (tokens - reply.tokens) for reply in replies]
