"""The states of recurrent layers in sampling. Each sample starts from a copy of its prompt's."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from opsd.types import RecurrentState, Scan


class RecurrentCache:
    """A `Recurrence` for one new token of each sample that it holds. It is empty for a model that only attends."""

    def __init__(self, prompts: int, samples: int) -> None:
        self._samples = samples
        self._rows = list(range(prompts * samples))
        self._layers: dict[int, RecurrentState] = {}

    def store(self, layer: int, prompt: int, state: RecurrentState) -> None:
        if layer not in self._layers:
            self._layers[layer] = tuple(part.new_empty(len(self._rows), *part.shape[1:]) for part in state)
        for held, part in zip(self._layers[layer], state, strict=True):
            held[prompt * self._samples : (prompt + 1) * self._samples] = part

    def keep(self, rows: Sequence[int]) -> None:
        if len(rows) < len(self._rows):
            places = torch.searchsorted(torch.tensor(self._rows), torch.tensor(rows))
            for layer, state in self._layers.items():
                self._layers[layer] = tuple(part[places] for part in state)
            self._rows = list(rows)

    def __call__(self, layer: int, scan: Scan, inputs: Tensor) -> Tensor:
        output, state = scan(inputs.transpose(0, 1), self._layers[layer])
        for held, part in zip(self._layers[layer], state, strict=True):
            held.copy_(part)  # in place, for a CUDA graph
        return output.transpose(0, 1)

    @contextmanager
    def undone(self) -> Iterator[None]:
        """Steps that are taken inside leave no trace."""
        before = [(part, part.clone()) for state in self._layers.values() for part in state]
        yield
        for part, copy in before:
            part.copy_(copy)
