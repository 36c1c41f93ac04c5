"""Bytes on one device at one moment, by what they are for."""

from collections.abc import Iterable, Mapping

PARTS = ("weights", "gradients", "optimizer", "teachers", "activations", "cache", "loss", "reserve")
FLOAT = 4

Parts = Mapping[str, float]


def added(*parts: Parts) -> dict[str, float]:
    return {name: sum(each.get(name, 0) for each in parts) for name in PARTS}


def largest(moments: Iterable[Parts]) -> Parts:
    return max(moments, key=lambda parts: sum(parts.values()))
