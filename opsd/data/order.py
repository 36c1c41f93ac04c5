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
    shortfall: int = 0  # the rows that short last steps lacked, in a run that was then made longer

    @classmethod
    def from_config(cls, config: Config, rows: int, step: int = 0, drawn: int = 0) -> "DataOrder":
        """For a run whose first `step` steps have drawn `drawn` rows."""
        train = config.train
        shortfall = step * train.prompts_per_step - drawn
        if train.epochs is None:
            draws = (train.steps or DEFAULT_STEPS) * train.prompts_per_step - shortfall
        else:
            draws = max(1, round(train.epochs * rows))
        return cls(rows, train.prompts_per_step, draws, config.seed if config.data.shuffle else None, shortfall)

    @property
    def steps(self) -> int:
        return math.ceil((self.draws + self.shortfall) / self.per_step)

    def drawn_by(self, step: int) -> int:
        return min(step * self.per_step - self.shortfall, self.draws)

    def rows_of(self, step: int) -> list[int]:
        """Steps count from 1. A run measured in epochs may end on a short one."""
        draws = range(self.drawn_by(step - 1), self.drawn_by(step))
        if self.seed is None:
            return [draw % self.rows for draw in draws]
        return [int(_shuffled(self.rows, self.seed, draw // self.rows)[draw % self.rows]) for draw in draws]


@lru_cache(maxsize=2)
def _shuffled(rows: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(rows)
