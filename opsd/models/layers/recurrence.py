"""Recurrent layers over a packed sequence, in which each completion starts from its prompt's last state.

A stock layer would carry its state from one completion into the next, and give no error.
"""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from opsd.models.layers.scan_plan import Boundary, ScanPlan, plan_scans
from opsd.types import PrefixCache, RecurrentState, RecurrentStates, Scan, Segment

# A scan takes up to about this many tokens of several sequences. A CPU's should stay in its cache, and a GPU's fill it.
BUNDLE_TOKENS = 1024
GPU_BUNDLE_TOKENS = 16384


class PackedRecurrence:
    """Built once for a sequence and used by every recurrent layer. It scans many prompts or completions as a batch."""

    def __init__(self, segments: Sequence[Segment], cache: PrefixCache | None = None, record: bool = False) -> None:
        self._segments = segments
        self._cache = cache
        self._records = record
        self._record: RecurrentStates | None = {} if record else None
        self._planned: tuple[ScanPlan, Tensor, Tensor] | None = None

    def __call__(self, layer: int, scan: Scan, inputs: Tensor) -> Tensor:
        plan, tokens, places = self._plan(inputs.device)
        states: dict[Boundary, RecurrentState] = {}
        for prompt, known in enumerate(self._cache.recurrent[layer] if self._cache else ()):
            states |= {Boundary(prompt, length): state for length, state in known.items()}

        # One gather and a split: the backward of each bundle's own gather would allocate a whole sequence's gradient.
        padded = inputs[0].index_select(0, tokens).split([bundle.size for bundle in plan.bundles])
        outputs = []
        for bundle, bundle_inputs in zip(plan.bundles, padded, strict=True):
            starts = [states[piece.start] for piece in bundle.pieces if piece.start]
            output, state = scan(bundle_inputs.unflatten(0, (len(bundle.pieces), -1)), _batched(starts))
            outputs.append(output.flatten(0, 1))
            if ends := [piece.end for piece in bundle.pieces if piece.end]:
                states.update(zip(ends, zip(*(part.split(1) for part in state), strict=True), strict=True))

        if self._record is not None:
            self._record[layer] = self._by_prompt(states)
        return torch.cat(outputs).index_select(0, places)[None]

    def take_record(self) -> RecurrentStates:
        """Hand over the states of each of the sequence's prompts. They are let go of, as `PackedAttention`'s are."""
        record = self._record
        self._record = None
        return record or {}

    def _by_prompt(self, states: dict[Boundary, RecurrentState]) -> list[dict[int, RecurrentState]]:
        """List each prompt's states by their lengths, from that of the prefix which it shares."""
        prompts: list[dict[int, RecurrentState]] = [{} for _ in self._segments]
        for (prompt, length), state in states.items():
            prompts[prompt][length] = state
        for known, segment in zip(prompts, self._segments, strict=True):
            if segment.prefix_length:
                known[segment.prefix_length] = states[Boundary(segment.prefix_owner, segment.prefix_length)]
        return prompts

    def _plan(self, device: torch.device) -> tuple[ScanPlan, Tensor, Tensor]:
        """Return the plan, with its `tokens` and `places` on the device. Most models have no layer that asks for it."""
        if self._planned is None:
            cached_prompts = len(self._cache.prompts) if self._cache else 0
            plan = plan_scans(self._segments, cached_prompts, self._records, _bundle_tokens(device))
            tokens = torch.from_numpy(plan.tokens).to(device, non_blocking=True)
            places = torch.from_numpy(plan.places).to(device, non_blocking=True)
            self._planned = plan, tokens, places
        return self._planned


class ContinuedRecurrence:
    """Scans pieces of several sequences, which lie end to end, each from a state of its own."""

    def __init__(self, lengths: Sequence[int], states: Sequence[dict[int, RecurrentState]]) -> None:
        """Each piece has its states by layer, which are replaced by those at its end."""
        self._lengths = list(lengths)
        self._states = states

    def __call__(self, layer: int, scan: Scan, inputs: Tensor) -> Tensor:
        pieces = inputs[0].split(self._lengths)
        outputs = {}
        for numbers in self._batches(_bundle_tokens(inputs.device)):
            starts = _batched([self._states[number][layer] for number in numbers])
            output, ends = scan(torch.stack([pieces[number] for number in numbers]), starts)
            for row, number in enumerate(numbers):
                outputs[number] = output[row]
                self._states[number][layer] = tuple(part[row : row + 1] for part in ends)
        return torch.cat([outputs[number] for number in range(len(pieces))])[None]

    def _batches(self, bundle_tokens: int) -> Iterator[list[int]]:
        """Yield the numbers of pieces that are scanned together. Padding would spoil a last state, so none has any."""
        by_length: dict[int, list[int]] = {}
        for number, length in enumerate(self._lengths):
            by_length.setdefault(length, []).append(number)
        for length, numbers in by_length.items():
            size = max(1, bundle_tokens // length)
            for start in range(0, len(numbers), size):
                yield numbers[start : start + size]


def _bundle_tokens(device: torch.device) -> int:
    return BUNDLE_TOKENS if device.type == "cpu" else GPU_BUNDLE_TOKENS


def _batched(states: Sequence[RecurrentState]) -> RecurrentState | None:
    """Join the states of single sequences into those of a batch. One that all of them share is not copied."""
    if not states:
        return None
    if all(state is states[0] for state in states):
        return tuple(part.expand(len(states), *part.shape[1:]) for part in states[0])
    return tuple(torch.cat(parts) for parts in zip(*states, strict=True))
