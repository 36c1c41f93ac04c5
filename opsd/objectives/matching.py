"""Whether a reply gives the reference answer."""

import re
from collections.abc import Sequence

RELAXED_TOLERANCE = 0.05  # ChartQA's

_NUMBER = re.compile(r"[-+]?(\d{1,3}(,\d{3})+|\d+|(?=\.\d))(\.\d+)?")


def is_correct(reply: str, answers: Sequence[str], relaxed: bool) -> bool:
    """Text is compared without case or a closing full stop, and numbers by value."""
    tolerance = RELAXED_TOLERANCE if relaxed else 0.0
    return any(_matches(_plain(reply), _plain(answer), tolerance) for answer in answers)


def _plain(text: str) -> str:
    return " ".join(text.casefold().split()).removesuffix(".").rstrip()


def _number(text: str) -> float | None:
    text = text.removesuffix("%").rstrip()
    return float(text.replace(",", "")) if _NUMBER.fullmatch(text) else None


def _matches(reply: str, answer: str, tolerance: float) -> bool:
    given, expected = _number(reply), _number(answer)
    if given is None or expected is None:
        return reply == answer
    # The slack keeps a reply that is off by exactly the tolerance from failing on binary rounding.
    return abs(given - expected) <= tolerance * abs(expected) * (1 + 1e-9)
