"""The states of a model's recurrent layers during decoding. Each sample starts from a copy of its prompt's states."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from opsd.rollout.requests import SampleState
from opsd.types import RecurrentState, Scan


class RecurrentCache:
    """The recurrent states of each row of the decode batch. It stays empty for a model that has only attention.

    It is also the `Recurrence` that the decoder's recurrent layers call in a decode step.

    Attributes:
        rows: The maximum batch size.
        paused_states: The states, by layer, of episodes that are outside the batch. They cannot stay in an unused row,
            since the padding of a CUDA graph's batch overwrites those.
    """

    def __init__(self, rows: int) -> None:
        self.rows = rows
        self._layers: dict[int, RecurrentState] = {}  # by layer, a tuple of [rows, ...] buffers
        self.paused_states: dict[SampleState, dict[int, RecurrentState]] = {}

    @property
    def tensors(self) -> list[Tensor]:
        """The [rows, ...] state buffers of all layers. There are none before the first states are stored."""
        buffers: list[Tensor] = []
        for layer_buffers in self._layers.values():
            buffers += layer_buffers
        return buffers

    def store(self, first_row: int, states: Sequence[Mapping[int, RecurrentState]]) -> None:
        """Copy several samples' states to consecutive rows from `first_row` on, allocating the buffers at first use.

        Each item of `states` maps a layer to one sample's [1, ...] state tensors.
        """
        for layer, first_state in states[0].items():
            if layer not in self._layers:
                self._layers[layer] = tuple(part.new_zeros(self.rows, *part.shape[1:]) for part in first_state)
            for index, buffer in enumerate(self._layers[layer]):
                parts = [sample_states[layer][index] for sample_states in states]
                torch.cat(parts, out=buffer[first_row : first_row + len(states)])

    def copy_of(self, row: int) -> dict[int, RecurrentState]:
        """Return a copy of one row's recurrent states, as [1, ...] tensors by layer."""
        states = {}
        for layer, buffers in self._layers.items():
            states[layer] = tuple(buffer[row : row + 1].clone() for buffer in buffers)
        return states

    def release(self) -> None:
        """Free the memory of all states."""
        self._layers.clear()
        self.paused_states.clear()

    def move(self, source_row: int, target_row: int) -> None:
        """Overwrite the states of `target_row` with those of `source_row`, when a sample changes its row."""
        for buffer in self.tensors:
            buffer[target_row] = buffer[source_row]

    def __call__(self, layer: int, scan: Scan, inputs: Tensor) -> Tensor:
        """Advance one recurrent layer by one token for each row, and update its cached states in place.

        `scan` is the layer's computation. The inputs and the result are [1, rows, channels].
        """
        old_state = tuple(buffer[: inputs.shape[1]] for buffer in self._layers[layer])
        output, new_state = scan(inputs.transpose(0, 1), old_state)  # each row is a sequence of one token
        for old_part, new_part in zip(old_state, new_state, strict=True):
            old_part.copy_(new_part)  # in place, since a CUDA graph needs fixed addresses
        return output.transpose(0, 1)
