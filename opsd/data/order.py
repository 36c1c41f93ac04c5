"""Which rows each step trains on: a function of the seed and the step alone."""

import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from opsd.config.schema import DEFAULT_STEPS, Config


@dataclass(frozen=True)
class DataOrder:
    """Epochs laid end to end, and cut into steps."""

    rows: int
    per_step: int
    draws: int  # over the whole run
    seed: int | None  # None keeps the file's order

    @classmethod
    def from_config(cls, config: Config, rows: int) -> "DataOrder":
        train = config.train
        if train.epochs is None:
            draws = (train.steps or DEFAULT_STEPS) * train.prompts_per_step
        else:
            draws = max(1, round(train.epochs * rows))
        return cls(rows, train.prompts_per_step, draws, config.seed if config.data.shuffle else None)

    @property
    def steps(self) -> int:
        return math.ceil(self.draws / self.per_step)

    def rows_of(self, step: int) -> list[int]:
        """Steps count from 1. A run measured in epochs may end on a short one."""
        draws = range((step - 1) * self.per_step, min(step * self.per_step, self.draws))
        if self.seed is None:
            return [draw % self.rows for draw in draws]
        return [int(_shuffled(self.rows, self.seed, draw // self.rows)[draw % self.rows]) for draw in draws]


@lru_cache(maxsize=2)
def _shuffled(rows: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(rows)
