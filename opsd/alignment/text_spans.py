"""The mapping from a match of a regular expression in a sample's text to the tokens that it covers."""

import re
from bisect import bisect_left, bisect_right
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate
from typing import Self

from opsd.alignment.spellings import spell_alone
from opsd.models import Family
from opsd.types import Completion

NO_TOKENS = slice(0, 0)  # the empty span


@dataclass(frozen=True)
class DecodedReply:
    """A reply's exact text, with the byte offsets of its sampled tokens.

    Attributes:
        text: The reply. Each byte that is not valid UTF-8 is one surrogate character.
        token_offsets: The byte offset at which each sampled token begins, followed by that at which the last one ends.
    """

    text: str
    token_offsets: list[int]

    @classmethod
    def from_ids(cls, family: Family, start: str, ids: Completion) -> Self:
        """Decode the sampled `ids` after `start`, the beginning of the reply that the prompt already contained.

        A final control token, such as the stop token, contributes no text.
        """
        spellings = _cached_spellings(family)
        pieces = [spellings[token_id] if token_id < len(spellings) else "" for token_id in ids]
        if ids[-1] in family.control_tokens.ids:
            pieces[-1] = ""

        start_bytes = start.encode()
        sampled_bytes = "".join(pieces).encode("latin-1")
        text = (start_bytes + sampled_bytes).decode(errors="surrogateescape")
        token_offsets = list(accumulate(map(len, pieces), initial=len(start_bytes)))
        return cls(text, token_offsets)

    def tokens_matching(self, pattern: str) -> slice:
        """Return the slice of the tokens that lie wholly inside a pattern's first match, or `NO_TOKENS` if none do.

        If the pattern has groups, its first group is used in place of the whole match.
        """
        match = re.search(pattern, self.text, re.DOTALL)
        if match is None:
            return NO_TOKENS
        start, end = match.span(1 if match.re.groups else 0)
        if start == end:  # this is also so for a group that took no part in the match
            return NO_TOKENS

        offsets = self.token_offsets
        first_token = bisect_left(offsets, self._byte_offset(start))
        stop_token = bisect_right(offsets, self._byte_offset(end)) - 1
        has_text = first_token < stop_token and offsets[first_token] < offsets[stop_token]
        return slice(first_token, stop_token) if has_text else NO_TOKENS

    def _byte_offset(self, characters: int) -> int:
        """Convert an offset in `text` from characters to bytes."""
        return len(self.text[:characters].encode(errors="surrogateescape"))


@lru_cache(maxsize=4)
def _cached_spellings(family: Family) -> list[str]:
    """Return the bytes of each token of a model's vocabulary, by id, as strings with one character for each byte."""
    return spell_alone(family).by_id
