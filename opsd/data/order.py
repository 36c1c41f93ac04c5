"""Which rows each step trains on, and at what resolution: functions of the seed and the step alone."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import lru_cache

import numpy as np

from opsd.config import DEFAULT_STEPS, Config


@dataclass(frozen=True)
class DataOrder:
    """Epochs laid end to end, and cut into steps. Weighted sources take turns, and each has its own epochs."""

    sizes: tuple[int, ...]  # of the sources, whose rows are numbered on from each other's
    weights: tuple[float, ...]
    per_step: int
    draws: int  # over the whole run
    seed: int | None  # None keeps the file's order
    # The rows that earlier steps lacked of `per_step`: short last steps of a run that was then made longer, or the
    # steps of a fork's parent. It is negative if those were larger.
    shortfall: int = 0

    @classmethod
    def from_config(cls, config: Config, sizes: Sequence[int], step: int = 0, drawn: int = 0) -> "DataOrder":
        """For a run whose first `step` steps have drawn `drawn` rows."""
        train = config.train
        shortfall = step * train.prompts_per_step - drawn
        if train.epochs is None:
            draws = (train.steps or DEFAULT_STEPS) * train.prompts_per_step - shortfall
        else:
            draws = max(1, round(train.epochs * sum(sizes)))
        weights = tuple(source.weight for source in config.data.train if source.weight)
        blend = (tuple(sizes), weights) if weights else ((sum(sizes),), (1.0,))
        return cls(*blend, train.prompts_per_step, draws, config.seed if config.data.shuffle else None, shortfall)

    @property
    def steps(self) -> int:
        return math.ceil((self.draws + self.shortfall) / self.per_step)

    def drawn_by(self, step: int) -> int:
        return min(step * self.per_step - self.shortfall, self.draws)

    def rows_of(self, step: int) -> list[int]:
        """Steps count from 1. A run measured in epochs may end on a short one."""
        first, end = self.drawn_by(step - 1), self.drawn_by(step)
        shares = [Fraction(weight) / sum(map(Fraction, self.weights)) for weight in self.weights]
        # A source's draw k falls due at (k + 1/2) / its share. Those that are due by this moment all precede `first`.
        moment = max(0, first - len(shares))
        counts = [max(0, math.ceil(moment * share - Fraction(1, 2))) for share in shares]
        rows = []
        for draw in range(sum(counts), end):
            source = min(range(len(shares)), key=lambda each: (2 * counts[each] + 1) / shares[each])
            if draw >= first:
                rows.append(self._row(source, counts[source]))
            counts[source] += 1
        return rows

    def _row(self, source: int, draw: int) -> int:
        epoch, place = divmod(draw, self.sizes[source])
        if self.seed is not None:
            place = int(_shuffled(self.sizes[source], self.seed, epoch, source)[place])
        return sum(self.sizes[:source]) + place


def image_budget_at(step: int, config: Config) -> int | None:
    """Each budget once in every round of steps, in a new order."""
    budgets = config.data.image_token_budgets
    if not budgets:
        return None
    round_number, place = divmod(step - 1, len(budgets))
    return budgets[np.random.default_rng([config.seed, round_number, 0, 1]).permutation(len(budgets))[place]]


@lru_cache(maxsize=64)
def _shuffled(rows: int, seed: int, epoch: int, source: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch, source] if source else [seed, epoch]).permutation(rows).astype(np.uint32)
