"""Recurrent layers over a packed sequence, in which each completion starts from its prompt's last state.

A stock layer would carry its state from one completion into the next, and give no error.
"""

from collections.abc import Iterator, Sequence
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from opsd.types import PrefixCache, RecurrentState, RecurrentStates, Scan, Segment

# Completions are scanned in bundles of about this many tokens: few calls for short ones, little padding for long ones.
BUNDLE_TOKENS = 1024


class PackedRecurrence:
    """Built once for a sequence and used by every recurrent layer.

    A state cannot be cut short as keys can, so a prompt is scanned in pieces that end where others branch off.
    """

    def __init__(self, segments: Sequence[Segment], cache: PrefixCache | None = None, record: bool = False) -> None:
        self._segments, self._cache = segments, cache
        self._record: RecurrentStates | None = {} if record else None
        self._cuts: list[list[int]] = []  # for each segment, counted from its prompt's first token
        for index, segment in enumerate(segments, start=len(cache.prompts) if cache else 0):
            start, end = segment.prefix_length, segment.prefix_length + segment.prompt
            wanted = {other.prefix_length for other in segments if other.prefix_owner == index}
            if record:  # a later sequence may share its images, or feed only its last token
                wanted |= {segment.image_prefix_length, end - 1}
            self._cuts.append([start, *sorted(cut for cut in wanted if start < cut < end), end])

    def __call__(self, layer: int, scan: Scan, inputs: Tensor) -> Tensor:
        prompts = list(self._cache.recurrent[layer]) if self._cache else []
        lengths = [length for segment in self._segments for length in (segment.prompt, sum(segment.completions))]
        stretches, outputs = iter(inputs.split(lengths, dim=1)), []
        for segment, cuts in zip(self._segments, self._cuts, strict=True):
            states = {cuts[0]: prompts[segment.prefix_owner][cuts[0]]} if segment.prefix_length else {}
            pieces = next(stretches).split([end - start for start, end in pairwise(cuts)], dim=1)
            for (start, end), piece in zip(pairwise(cuts), pieces, strict=True):
                output, states[end] = scan(piece, states.get(start))
                outputs.append(output[0])
            prompts.append(states)
            outputs += _completions(scan, next(stretches)[0], segment.completions, states[cuts[-1]])
        if self._record is not None:
            self._record[layer] = prompts
        return torch.cat(outputs)[None]

    def take_record(self) -> RecurrentStates:
        """The states of each of the sequence's prompts. They are let go of, as `PackedAttention`'s are."""
        record, self._record = self._record, None
        return record or {}


def _completions(scan: Scan, inputs: Tensor, lengths: Sequence[int], state: RecurrentState) -> list[Tensor]:
    """A bundle is scanned as one batch. Padding comes last, so no token sees it."""
    bundled, outputs = list(_bundles(lengths)), []
    for bundle, tokens in zip(bundled, inputs.split(list(map(sum, bundled)) or [0]), strict=False):
        start = tuple(part.expand(len(bundle), *part.shape[1:]) for part in state)
        padded, _ = scan(pad_sequence(list(tokens.split(bundle)), batch_first=True), start)
        outputs += [output[:length] for output, length in zip(padded, bundle, strict=True)]
    return outputs


def _bundles(completions: Sequence[int]) -> Iterator[list[int]]:
    bundle: list[int] = []
    for length in filter(None, completions):
        if bundle and sum(bundle) + length > BUNDLE_TOKENS:
            yield bundle
            bundle = []
        bundle.append(length)
    if bundle:
        yield bundle
