"""Detection of the opening tokens that a prompt shares with another, whose keys and values it can then reuse."""

from bisect import bisect
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from opsd.types import ImagePrefix, Prompt

# Sharing makes attention gather its keys, which is not worth it for the few template tokens that open every prompt.
SHORTEST_TEXT_PREFIX = 16


class SharedPrefix(NamedTuple):
    """The opening tokens of a prompt whose keys and values come from another prompt."""

    length: int = 0  # 0 if nothing is shared
    owner: int = 0  # the other prompt's index, counting the cached prompts first and then those of the sequence


def shareable_prefix(prompt: Prompt) -> ImagePrefix | None:
    """Return a prompt's prefix up to the end of its last image, or `None` if it has no image or nothing follows it."""
    return prompt.image_prefix if 0 < prompt.image_prefix.length < len(prompt) else None


def shared_prefixes(prompts: Sequence[Prompt], cached: Sequence[Prompt]) -> list[SharedPrefix]:
    """Return, for each of `prompts`, the prefix that it can reuse from a `cached` prompt or from an earlier one.

    A prompt that is itself cached reuses all but its last token, which is never shared because its hidden state is
    needed. Prompts with images share up to the end of the last image. Text-only prompts share with earlier ones as far
    as they are equal, which typically covers a system prompt, the tools' schemas or few-shot examples.
    """
    cached_owners = {prompt: index for index, prompt in enumerate(cached)}
    image_owners = {prompt.image_prefix: index for index, prompt in enumerate(cached)}
    text_index = _TextPrefixIndex()
    prefixes = []
    for index, prompt in enumerate(prompts, start=len(cached)):
        prefix = SharedPrefix()
        if prompt in cached_owners and prompt.image_prefix.length < len(prompt):
            prefix = SharedPrefix(len(prompt) - 1, cached_owners[prompt])
        elif not prompt.images:
            prefix = text_index.add(index, prompt.id_array)
        elif image_prefix := shareable_prefix(prompt):
            owner = image_owners.setdefault(image_prefix, index)
            if owner != index:
                prefix = SharedPrefix(image_prefix.length, owner)
        prefixes.append(prefix)
    return prefixes


class _TextPrefixIndex:
    """An index of text-only prompts, which finds the longest prefix that a new prompt shares with any of them.

    The prompts are kept sorted, so that this prefix is always shared with one of the new prompt's two neighbours.
    """

    def __init__(self) -> None:
        self._sorted: list[tuple[bytes, int]] = []  # each prompt's ids as bytes, and its index
        self._ids: dict[int, np.ndarray] = {}
        self._prefixes: dict[int, SharedPrefix] = {}

    def add(self, index: int, ids: np.ndarray) -> SharedPrefix:
        """Add prompt number `index` with these token ids, and return the longest prefix that an earlier one has too.

        The prefix never includes the last token, and is empty if it would be shorter than `SHORTEST_TEXT_PREFIX`.
        """
        entry = (ids.tobytes(), index)
        position = bisect(self._sorted, entry)
        neighbours = [owner for _, owner in self._sorted[max(0, position - 1) : position + 1]]
        candidates = [SharedPrefix(_common_length(ids[:-1], self._ids[owner]), owner) for owner in neighbours]
        longest = max(candidates, default=SharedPrefix())
        prefix = self._with_original_owner(longest) if longest.length >= SHORTEST_TEXT_PREFIX else SharedPrefix()

        self._sorted.insert(position, entry)
        self._ids[index] = ids
        self._prefixes[index] = prefix
        return prefix

    def _with_original_owner(self, prefix: SharedPrefix) -> SharedPrefix:
        """Return `prefix` with, as its owner, the prompt that actually computes the prefix's last token.

        The given owner may itself reuse that token from another prompt. Only the one that computes it has a recurrent
        layer's state at that point.
        """
        owner = prefix.owner
        while self._prefixes[owner].length >= prefix.length:
            owner = self._prefixes[owner].owner
        return SharedPrefix(prefix.length, owner)


def _common_length(first: np.ndarray, second: np.ndarray) -> int:
    """Return the length of the longest common prefix of two arrays of token ids."""
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    return int(differences[0]) if len(differences) else length
