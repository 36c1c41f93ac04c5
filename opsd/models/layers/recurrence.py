"""Recurrent layers over a packed sequence, in which each completion starts from its prompt's final state.

transformers' own layer would silently carry its state from one completion into the next.
"""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from opsd.models.layers.scan_plan import Boundary, ScanPlan, plan_scans
from opsd.types import PrefixCache, RecurrentState, RecurrentStates, Scan, Segment

# The size of a batch of scans, in tokens. A CPU's should fit in its cache, and a GPU's should keep it busy.
BUNDLE_TOKENS = 1024
GPU_BUNDLE_TOKENS = 16384


class PackedRecurrence:
    """The `Recurrence` of one packed sequence, built once and called by every recurrent layer."""

    def __init__(self, segments: Sequence[Segment], cache: PrefixCache | None = None, record: bool = False) -> None:
        """Prepare the scans for a packed sequence.

        Args:
            segments: The lengths of each prompt and its completions.
            cache: The states of earlier prompts, which the segments may use as prefixes.
            record: Whether to keep each layer's states of the prompts for `take_record`.
        """
        self._segments = segments
        self._cache = cache
        self._is_recording = record
        self._record: RecurrentStates | None = {} if record else None
        self._planned: tuple[ScanPlan, Tensor, Tensor] | None = None

    def __call__(self, layer: int, scan: Scan, inputs: Tensor) -> Tensor:
        """Run one layer's `scan` over [1, tokens, channels], and return its outputs as [1, tokens, width].

        Prompts and completions are scanned in batches, each from the state at the end of what precedes it.
        """
        plan, bundled_tokens, output_indices = self._plan(inputs.device)
        states = self._cached_states(layer)

        # One gather and a split, since the backward of a gather per bundle would allocate a whole sequence's gradient.
        bundle_sizes = [bundle.size for bundle in plan.bundles]
        inputs_by_bundle = inputs[0].index_select(0, bundled_tokens).split(bundle_sizes)
        outputs = []
        for bundle, bundle_inputs in zip(plan.bundles, inputs_by_bundle, strict=True):
            batch = bundle_inputs.unflatten(0, (len(bundle.pieces), -1))  # [pieces, length, channels]
            initial_states = [states[piece.start] for piece in bundle.pieces if piece.start]
            output, final_state = scan(batch, _batch_states(initial_states))
            outputs.append(output.flatten(0, 1))

            end_boundaries = [piece.end for piece in bundle.pieces if piece.end]  # all pieces have one, or none has
            if end_boundaries:
                states.update(zip(end_boundaries, _unbatch_state(final_state), strict=True))

        if self._record is not None:
            self._record[layer] = self._states_by_prompt(states)
        return torch.cat(outputs).index_select(0, output_indices)[None]

    def take_record(self) -> RecurrentStates:
        """Return the recorded states by layer and prompt, and drop this object's reference to them.

        Keeping them would form a cycle through autograd, as `PackedAttention.take_record` explains.
        """
        record = self._record
        self._record = None
        return record or {}

    def _cached_states(self, layer: int) -> dict[Boundary, RecurrentState]:
        """Return one layer's states from the prefix cache, keyed by their prompt and their length in tokens."""
        states = {}
        if self._cache:
            for prompt, state_by_length in enumerate(self._cache.recurrent[layer]):
                for length, state in state_by_length.items():
                    states[Boundary(prompt, length)] = state
        return states

    def _states_by_prompt(self, states: dict[Boundary, RecurrentState]) -> list[dict[int, RecurrentState]]:
        """Regroup states into a map from length to state for each prompt, adding the state after its shared prefix."""
        by_prompt: list[dict[int, RecurrentState]] = [{} for _ in self._segments]
        for (prompt, length), state in states.items():
            by_prompt[prompt][length] = state
        for state_by_length, segment in zip(by_prompt, self._segments, strict=True):
            if segment.prefix_length:
                state_by_length[segment.prefix_length] = states[Boundary(segment.prefix_owner, segment.prefix_length)]
        return by_prompt

    def _plan(self, device: torch.device) -> tuple[ScanPlan, Tensor, Tensor]:
        """Return the scan plan, with its `bundled_tokens` and `output_indices` as tensors on `device`.

        It is built on first use, since most models have no recurrent layer.
        """
        if self._planned is None:
            cached_prompts = len(self._cache.prompts) if self._cache else 0
            plan = plan_scans(self._segments, cached_prompts, self._is_recording, _bundle_tokens(device))
            bundled_tokens = torch.from_numpy(plan.bundled_tokens).to(device, non_blocking=True)
            output_indices = torch.from_numpy(plan.output_indices).to(device, non_blocking=True)
            self._planned = (plan, bundled_tokens, output_indices)
        return self._planned


class ContinuedRecurrence:
    """A `Recurrence` over concatenated pieces of several sequences, each of which continues from its own state."""

    def __init__(self, lengths: Sequence[int], states: Sequence[dict[int, RecurrentState]]) -> None:
        """Take each piece's length and its states by layer. Each call overwrites a layer's state with the final one."""
        self._lengths = list(lengths)
        self._states = states

    def __call__(self, layer: int, scan: Scan, inputs: Tensor) -> Tensor:
        """Run one layer's `scan` on each piece of [1, tokens, channels], store its final state, and return the outputs.

        The outputs are [1, tokens, width], in the order of the inputs.
        """
        pieces = inputs[0].split(self._lengths)
        output_by_piece = {}
        for indices in self._equal_length_batches(_bundle_tokens(inputs.device)):
            initial_state = _batch_states([self._states[index][layer] for index in indices])
            output, final_state = scan(torch.stack([pieces[index] for index in indices]), initial_state)
            for row, index in enumerate(indices):
                output_by_piece[index] = output[row]  # [length, width]
                self._states[index][layer] = tuple(tensor[row : row + 1] for tensor in final_state)
        return torch.cat([output_by_piece[index] for index in range(len(pieces))])[None]

    def _equal_length_batches(self, bundle_tokens: int) -> Iterator[list[int]]:
        """Yield the indices of pieces to scan together, up to `bundle_tokens` at a time.

        The pieces of a batch have equal lengths, since padding would corrupt their final states.
        """
        indices_by_length: dict[int, list[int]] = {}
        for index, length in enumerate(self._lengths):
            indices_by_length.setdefault(length, []).append(index)
        for length, indices in indices_by_length.items():
            batch_size = max(1, bundle_tokens // length)
            for start in range(0, len(indices), batch_size):
                yield indices[start : start + batch_size]


def _bundle_tokens(device: torch.device) -> int:
    """Return how many tokens one batch of scans should have on `device`."""
    return BUNDLE_TOKENS if device.type == "cpu" else GPU_BUNDLE_TOKENS


def _batch_states(states: Sequence[RecurrentState]) -> RecurrentState | None:
    """Concatenate the states of single sequences, tuples of [1, ...], into one of [sequences, ...], or `None` if empty.

    If all are the same object, it is expanded without a copy.
    """
    if not states:
        return None
    if all(state is states[0] for state in states):
        return tuple(tensor.expand(len(states), *tensor.shape[1:]) for tensor in states[0])
    return tuple(torch.cat(tensors) for tensors in zip(*states, strict=True))


def _unbatch_state(state: RecurrentState) -> list[RecurrentState]:
    """Split the state of a batch, a tuple of [sequences, ...], into one tuple of [1, ...] views for each sequence."""
    rows_by_tensor = [tensor.split(1) for tensor in state]
    return list(zip(*rows_by_tensor, strict=True))
