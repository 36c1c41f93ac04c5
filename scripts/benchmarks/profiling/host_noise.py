"""Draws whose noise comes from the host, to compare the sampler with. A run never uses them."""

import numpy as np
from torch import Tensor

from opsd.config import RolloutSettings
from opsd.rollout.draws import TorchDraws
from opsd.rollout.transfer import send


class HostNoise:
    """Takes the place of `Sampler.draws`. Each sample has a NumPy generator, which the host calls in every step.

    A seed gives other tokens than it does on the device, so compare the time for each token.
    """

    def __init__(self) -> None:
        self._generators: dict[int, np.random.Generator] = {}

    def __call__(self, keys: Tensor, positions: Tensor, steps: int, settings: RolloutSettings) -> TorchDraws:
        generators = []
        for key, position in zip(keys.tolist(), positions.tolist(), strict=True):
            if position == 0:
                self._generators[key] = np.random.default_rng(key % 2**64)
            generators.append(self._generators[key])
        draws = _HostDraws(keys, positions, steps, settings)
        draws.generators = generators
        return draws


class _HostDraws(TorchDraws):
    generators: list[np.random.Generator]

    def noise(self, step: int, count: int) -> Tensor:
        uniform = np.empty((len(self.generators), count))
        for generator, row in zip(self.generators, uniform, strict=True):
            generator.random(out=row)
        return send(uniform, self._keys.device).log_().neg_().float()
