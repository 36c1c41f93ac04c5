"""Finds the start of each prompt that a model need not read, since it reads or has read it for another."""

from bisect import bisect
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from opsd.types import ImagePrefix, Prompt

# Sharing makes attention gather its keys, which the few tokens that open every turn do not repay.
SHORTEST_TEXT_PREFIX = 16


class SharedPrefix(NamedTuple):
    length: int = 0
    owner: int = 0  # the prompt that has it, counting the cached prompts and then the sequence's


def shareable_prefix(prompt: Prompt) -> ImagePrefix | None:
    """Return the prompt up to the end of its last image, if it has one and goes on after it."""
    return prompt.image_prefix if 0 < prompt.image_prefix.length < len(prompt) else None


def shared_prefixes(prompts: Sequence[Prompt], cached: Sequence[Prompt]) -> list[SharedPrefix]:
    """Return what each prompt shares with a cached or an earlier one. Its last token is always its own.

    Prompts with images share up to the end of the last one. Prompts of text share as far as they are equal, which is
    typically a system prompt, the tools' schemas or a few examples.
    """
    cached_owners = {prompt: index for index, prompt in enumerate(cached)}
    image_owners = {prompt.image_prefix: index for index, prompt in enumerate(cached)}
    texts = _Texts()
    prefixes = []
    for index, prompt in enumerate(prompts, start=len(cached)):
        if prompt in cached_owners and prompt.image_prefix.length < len(prompt):
            prefixes.append(SharedPrefix(len(prompt) - 1, cached_owners[prompt]))
        elif not prompt.images:
            prefixes.append(texts.add(index, prompt.id_array))
        elif (prefix := shareable_prefix(prompt)) and image_owners.setdefault(prefix, index) != index:
            prefixes.append(SharedPrefix(prefix.length, image_owners[prefix]))
        else:
            prefixes.append(SharedPrefix())
    return prefixes


class _Texts:
    """The prompts of text so far. In sorted order, a neighbour has the longest prefix in common with a new one."""

    def __init__(self) -> None:
        self._sorted: list[tuple[bytes, int]] = []
        self._ids: dict[int, np.ndarray] = {}
        self._prefixes: dict[int, SharedPrefix] = {}

    def add(self, index: int, ids: np.ndarray) -> SharedPrefix:
        """Add a prompt, and return what it shares with an earlier one."""
        entry = ids.tobytes(), index
        place = bisect(self._sorted, entry)
        neighbours = [owner for _, owner in self._sorted[max(0, place - 1) : place + 1]]
        candidates = [SharedPrefix(_common_length(ids[:-1], self._ids[owner]), owner) for owner in neighbours]
        longest = max(candidates, default=SharedPrefix())
        prefix = self._at_its_reader(longest) if longest.length >= SHORTEST_TEXT_PREFIX else SharedPrefix()
        self._sorted.insert(place, entry)
        self._ids[index] = ids
        self._prefixes[index] = prefix
        return prefix

    def _at_its_reader(self, prefix: SharedPrefix) -> SharedPrefix:
        """Name as the owner the prompt that feeds the prefix's last token. Only it has a recurrent state there."""
        owner = prefix.owner
        while self._prefixes[owner].length >= prefix.length:
            owner = self._prefixes[owner].owner
        return SharedPrefix(prefix.length, owner)


def _common_length(first: np.ndarray, second: np.ndarray) -> int:
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    return int(differences[0]) if len(differences) else length
