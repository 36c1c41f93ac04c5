"""Memory breakdowns: the bytes on one device at one moment, by what they are used for."""

from collections.abc import Iterable, Mapping

MEMORY_PARTS = ("weights", "gradients", "optimizer", "teachers", "activations", "cache", "loss", "reserve")
FLOAT32_BYTES = 4

Breakdown = Mapping[str, float]  # bytes by a name in `MEMORY_PARTS`. A missing name counts as 0.


def add_breakdowns(*breakdowns: Breakdown) -> dict[str, float]:
    """Sum memory breakdowns part by part, for allocations that exist at the same time."""
    totals = {}
    for name in MEMORY_PARTS:
        totals[name] = sum(breakdown.get(name, 0) for breakdown in breakdowns)
    return totals


def largest_breakdown(breakdowns: Iterable[Breakdown]) -> Breakdown:
    """Return the memory breakdown with the largest total, which is the peak of moments that follow one another."""
    return max(breakdowns, key=lambda breakdown: sum(breakdown.values()))
