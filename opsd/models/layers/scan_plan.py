"""Planning the batched scans that take a recurrent layer over a packed sequence.

A recurrent state cannot be truncated as keys can, so a prompt is scanned in pieces that end wherever another prompt or
a completion branches off. Pieces whose initial states are known are scanned together, and then those that follow them.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from opsd.types import Segment


class Boundary(NamedTuple):
    """The key of a recurrent state: the one after the first `length` tokens of a prompt."""

    prompt: int  # its index, counting the cached prompts and then the sequence's
    length: int


@dataclass(frozen=True)
class ScanPiece:
    """Consecutive tokens of a packed sequence that are scanned as one sequence."""

    first_token: int
    length: int
    start: Boundary | None  # the state that it starts from, or None at the start of a prompt
    end: Boundary | None  # the key for its final state, or None if that is not needed


@dataclass(frozen=True)
class Bundle:
    """Pieces that are scanned as one batch, longest first. They are padded at the end, where no real token sees it."""

    pieces: list[ScanPiece]

    @property
    def length(self) -> int:
        """The length of the longest piece, to which all are padded."""
        return self.pieces[0].length

    @property
    def size(self) -> int:
        """The number of tokens in the batch, including the padding."""
        return len(self.pieces) * self.length


@dataclass(frozen=True)
class ScanPlan:
    """The batches in which a recurrent layer scans a packed sequence, with the indices that build and undo them.

    Attributes:
        bundles: The batches, each after those whose final states it starts from.
        bundled_tokens: The token at each position of all bundles, concatenated: [padded tokens]. Padding repeats a
            piece's last token.
        output_indices: The position of each token of the sequence in `bundled_tokens`: [tokens].
    """

    bundles: list[Bundle]
    bundled_tokens: np.ndarray
    output_indices: np.ndarray


def plan_scans(segments: Sequence[Segment], cached_prompts: int, record: bool, bundle_tokens: int) -> ScanPlan:
    """Plan the batched scans that take a recurrent layer over a packed sequence.

    Args:
        segments: The lengths of each prompt and its completions.
        cached_prompts: The number of prompts in the prefix cache, whose states are already known.
        record: Whether the scans must also produce the states that a later sequence may start from.
        bundle_tokens: The maximum size of a batch of several pieces, including padding.
    """
    # A state's depth is the number of scans that must run, one after another, to produce it.
    depth_by_state: dict[Boundary | None, int] = {}
    compatible_pieces: dict[tuple[int, bool, int], list[ScanPiece]] = {}
    for piece in _cut_into_pieces(segments, cached_prompts, record):
        depth = depth_by_state.get(piece.start, 0)
        # Padding would corrupt a final state, so a piece whose state is needed is batched only with equal lengths.
        required_length = piece.length if piece.end else 0
        group_key = (depth, piece.start is None, required_length)
        compatible_pieces.setdefault(group_key, []).append(piece)
        if piece.end:
            depth_by_state[piece.end] = depth + 1

    bundles = []
    for group_key in sorted(compatible_pieces):
        bundles += _bundle_by_length(compatible_pieces[group_key], bundle_tokens)
    bundled_tokens, output_indices = _bundle_indices(bundles)
    return ScanPlan(bundles, bundled_tokens, output_indices)


def _bundle_indices(bundles: Sequence[Bundle]) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices that gather a sequence's tokens into padded bundles, and those that restore the sequence.

    They are the `bundled_tokens`, [padded tokens], and the `output_indices`, [tokens], of a `ScanPlan`.
    """
    tokens = []
    is_padding = []
    for bundle in bundles:
        offsets = np.arange(bundle.length)
        for piece in bundle.pieces:
            tokens.append(piece.first_token + offsets.clip(max=piece.length - 1))
            is_padding.append(offsets >= piece.length)

    bundled_tokens = np.concatenate(tokens)
    real_positions = np.flatnonzero(~np.concatenate(is_padding))
    sequence_order = bundled_tokens[real_positions].argsort(kind="stable")
    return bundled_tokens, real_positions[sequence_order]


def _cut_into_pieces(segments: Sequence[Segment], cached_prompts: int, record: bool) -> Iterator[ScanPiece]:
    """Cut a packed sequence wherever a recurrent state is needed, and yield each piece after the one it starts from.

    A state is needed where another prompt or several completions branch off, and with `record`, also where a later
    sequence may start.
    """
    branch_lengths_by_prompt: dict[int, set[int]] = {}
    for segment in segments:
        if segment.prefix_length:
            branch_lengths_by_prompt.setdefault(segment.prefix_owner, set()).add(segment.prefix_length)

    first_token = 0
    for prompt, segment in enumerate(segments, start=cached_prompts):
        prompt_length = segment.prefix_length + segment.prompt
        cut_lengths = branch_lengths_by_prompt.get(prompt, set())
        if record:  # a later sequence may share the prompt's images, feed only its last token, or sample from it
            cut_lengths = cut_lengths | {segment.image_prefix_length, prompt_length - 1, prompt_length}
        pieces = _cut_prompt(segment, prompt, first_token, cut_lengths)
        first_token += segment.prompt

        completion_lengths = [length for length in segment.completions if length]
        if len(completion_lengths) <= 1 and prompt_length not in cut_lengths:
            # Nothing branches off at the prompt's end, so its last piece continues through the completion.
            pieces[-1] = replace(pieces[-1], length=pieces[-1].length + sum(completion_lengths), end=None)
            first_token += sum(completion_lengths)
        else:
            for length in completion_lengths:
                pieces.append(ScanPiece(first_token, length, start=Boundary(prompt, prompt_length), end=None))
                first_token += length
        yield from pieces


def _cut_prompt(segment: Segment, prompt: int, first_token: int, cut_lengths: set[int]) -> list[ScanPiece]:
    """Cut the tokens of a prompt that follow its shared prefix into pieces, each starting from the state of the last.

    Args:
        segment: The prompt's lengths.
        prompt: The prompt's index, for the keys of its states.
        first_token: The index in the packed sequence of its first token after the shared prefix.
        cut_lengths: The lengths, counted from the start of the whole prompt, at which a state is needed.
    """
    prompt_length = segment.prefix_length + segment.prompt
    inner_cuts = sorted(cut for cut in cut_lengths if segment.prefix_length < cut < prompt_length)
    start = Boundary(segment.prefix_owner, segment.prefix_length) if segment.prefix_length else None
    pieces = []
    for cut, next_cut in pairwise([segment.prefix_length, *inner_cuts, prompt_length]):
        end = Boundary(prompt, next_cut)
        pieces.append(ScanPiece(first_token + cut - segment.prefix_length, next_cut - cut, start, end))
        start = end
    return pieces


def _bundle_by_length(pieces: Sequence[ScanPiece], bundle_tokens: int) -> list[Bundle]:
    """Group pieces of similar length into batches of up to `bundle_tokens`, of which at most a quarter is padding."""
    bundles: list[Bundle] = []
    for piece in sorted(pieces, key=lambda piece: piece.length, reverse=True):
        if bundles:
            bundle = bundles[-1]
            has_space = bundle.size + bundle.length <= bundle_tokens
            is_long_enough = 4 * piece.length >= 3 * bundle.length
            if has_space and is_long_enough:
                bundle.pieces.append(piece)
                continue
        bundles.append(Bundle([piece]))
    return bundles
