"""Works out the scans that take a recurrent layer over a packed sequence, with many sequences in each.

A state cannot be cut short as keys can, so a prompt is scanned in pieces that end where others branch off. Pieces whose
starts are known are scanned together, and then those that follow them.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from opsd.types import Segment


class Boundary(NamedTuple):
    """Names the state after some tokens of a prompt."""

    prompt: int  # counting the cached prompts and then the sequence's
    length: int


@dataclass(frozen=True)
class Piece:
    """Tokens that lie side by side, and are scanned as one sequence."""

    first_token: int
    length: int
    start: Boundary | None  # None at the start of a prompt
    end: Boundary | None  # None if nothing reads its last state


@dataclass(frozen=True)
class Bundle:
    """Pieces that are scanned as one batch, longest first. Padding comes last, so no token sees it."""

    pieces: list[Piece]

    @property
    def length(self) -> int:
        return self.pieces[0].length

    @property
    def size(self) -> int:
        """Its tokens, with the padding."""
        return len(self.pieces) * self.length


@dataclass(frozen=True)
class ScanPlan:
    bundles: list[Bundle]  # each after those that it starts from
    tokens: np.ndarray  # of the sequence, for all bundles end to end. Padding repeats a piece's last.
    places: np.ndarray  # of each of the sequence's tokens in that


def plan_scans(segments: Sequence[Segment], cached_prompts: int, record: bool, bundle_tokens: int) -> ScanPlan:
    """Plan a sequence's scans. With `record`, they also give the states that a later sequence may start from."""
    depths: dict[Boundary | None, int] = {}
    batches: dict[tuple[int, bool, int], list[Piece]] = {}
    for piece in _pieces(segments, cached_prompts, record):
        depth = depths.get(piece.start, 0)
        # Padding would spoil a last state, so pieces whose states are read go only with others of their length.
        exact_length = piece.length if piece.end else 0
        batches.setdefault((depth, piece.start is None, exact_length), []).append(piece)
        if piece.end:
            depths[piece.end] = depth + 1
    bundles = [bundle for kind in sorted(batches) for bundle in _bundles(batches[kind], bundle_tokens)]

    tokens = []
    is_padding = []
    for bundle in bundles:
        steps = np.arange(bundle.length)
        for piece in bundle.pieces:
            tokens.append(piece.first_token + steps.clip(max=piece.length - 1))
            is_padding.append(steps >= piece.length)
    padded_tokens = np.concatenate(tokens)
    places = np.flatnonzero(~np.concatenate(is_padding))
    return ScanPlan(bundles, padded_tokens, places[padded_tokens[places].argsort(kind="stable")])


def _pieces(segments: Sequence[Segment], cached_prompts: int, record: bool) -> Iterator[Piece]:
    """Yield every piece after the one that it starts from."""
    branches: dict[int, set[int]] = {}
    for segment in segments:
        if segment.prefix_length:
            branches.setdefault(segment.prefix_owner, set()).add(segment.prefix_length)

    first_token = 0
    for prompt, segment in enumerate(segments, start=cached_prompts):
        length = segment.prefix_length + segment.prompt
        wanted = branches.get(prompt, set())
        if record:  # a later sequence may share its images, feed only its last token, or sample from it
            wanted = wanted | {segment.image_prefix_length, length - 1, length}
        pieces = _prompt_pieces(segment, prompt, first_token, wanted)
        first_token += segment.prompt

        completions = [tokens for tokens in segment.completions if tokens]
        if len(completions) <= 1 and length not in wanted:  # nothing branches off, so the scan runs on
            pieces[-1] = replace(pieces[-1], length=pieces[-1].length + sum(completions), end=None)
            first_token += sum(completions)
        else:
            for tokens in completions:
                pieces.append(Piece(first_token, tokens, Boundary(prompt, length), None))
                first_token += tokens
        yield from pieces


def _prompt_pieces(segment: Segment, prompt: int, first_token: int, wanted: set[int]) -> list[Piece]:
    """Cut a prompt's fed tokens at the `wanted` lengths."""
    length = segment.prefix_length + segment.prompt
    inner_cuts = sorted(cut for cut in wanted if segment.prefix_length < cut < length)
    start = Boundary(segment.prefix_owner, segment.prefix_length) if segment.prefix_length else None
    pieces = []
    for cut, next_cut in pairwise([segment.prefix_length, *inner_cuts, length]):
        end = Boundary(prompt, next_cut)
        pieces.append(Piece(first_token + cut - segment.prefix_length, next_cut - cut, start, end))
        start = end
    return pieces


def _bundles(pieces: Sequence[Piece], bundle_tokens: int) -> list[Bundle]:
    """Bundle pieces of like length, so that at most a quarter of a bundle is padding."""
    bundles: list[Bundle] = []
    for piece in sorted(pieces, key=lambda piece: piece.length, reverse=True):
        last = bundles[-1] if bundles else None
        if last and last.size + last.length <= bundle_tokens and 4 * piece.length >= 3 * last.length:
            last.pieces.append(piece)
        else:
            bundles.append(Bundle([piece]))
    return bundles
