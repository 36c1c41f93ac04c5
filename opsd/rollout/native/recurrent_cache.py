"""The states of recurrent layers in sampling. Each sample starts from a copy of its prompt's."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from opsd.rollout.requests import SampleState
from opsd.types import RecurrentState, Scan


class RecurrentCache:
    """A `Recurrence` for one new token of each of the batch's rows. It is empty for a model that only attends."""

    def __init__(self, rows: int) -> None:
        self.rows = rows
        self._layers: dict[int, RecurrentState] = {}
        # The states of episodes that have no row. They cannot stay in a spare one, to which a graph's padding writes.
        self.set_aside: dict[SampleState, dict[int, RecurrentState]] = {}

    @property
    def tensors(self) -> list[Tensor]:
        return [part for state in self._layers.values() for part in state]

    def store(self, first_row: int, states: Sequence[Mapping[int, RecurrentState]]) -> None:
        """Copy each sample's states, by layer, to the rows from `first_row` on."""
        for layer, first_state in states[0].items():
            if layer not in self._layers:
                self._layers[layer] = tuple(part.new_zeros(self.rows, *part.shape[1:]) for part in first_state)
            for number, held in enumerate(self._layers[layer]):
                parts = [sample_states[layer][number] for sample_states in states]
                torch.cat(parts, out=held[first_row : first_row + len(states)])

    def copy_of(self, row: int) -> dict[int, RecurrentState]:
        """Return a row's states, by layer."""
        return {layer: tuple(part[row : row + 1].clone() for part in state) for layer, state in self._layers.items()}

    def release(self) -> None:
        self._layers.clear()
        self.set_aside.clear()

    def move(self, source: int, row: int) -> None:
        for held in self.tensors:
            held[row] = held[source]

    def __call__(self, layer: int, scan: Scan, inputs: Tensor) -> Tensor:
        before = tuple(part[: inputs.shape[1]] for part in self._layers[layer])
        output, after = scan(inputs.transpose(0, 1), before)
        for held, part in zip(before, after, strict=True):
            held.copy_(part)  # in place, for a CUDA graph
        return output.transpose(0, 1)
