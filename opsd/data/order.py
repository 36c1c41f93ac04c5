"""The examples that each step trains on, and their image resolution.

Both depend only on the settings, the seed and the step, so a resumed run or another number of ranks gets the same.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import lru_cache

import numpy as np

from opsd.config import DEFAULT_STEPS, Config


@dataclass(frozen=True)
class DataOrder:
    """The order in which a run draws its training examples: epochs laid end to end, and cut into steps.

    Weighted sources are interleaved in proportion to their weights, and each goes through its own epochs.

    Attributes:
        sizes: The number of examples in each source. Examples are numbered consecutively across the sources.
        weights: Each source's weight in the blend.
        per_step: The number of examples that a step draws.
        draws: The number of examples that the whole run draws.
        seed: The seed of the shuffles, or `None` to keep the files' order.
        shortfall: How many fewer examples the earlier steps drew than `per_step` each. That happens when a run that
            ended on a short step is extended, or a fork changes the step's size. It is negative if they drew more.
    """

    sizes: tuple[int, ...]
    weights: tuple[float, ...]
    per_step: int
    draws: int
    seed: int | None
    shortfall: int = 0

    @classmethod
    def from_config(cls, config: Config, sizes: Sequence[int], step: int = 0, drawn: int = 0) -> "DataOrder":
        """Return the order of a run whose training sources have `sizes` examples each.

        A resumed or forked run passes the number of steps that are done as `step`, and the number of examples that they
        drew as `drawn`.
        """
        train = config.train
        shortfall = step * train.prompts_per_step - drawn
        if train.epochs is None:
            draws = (train.steps or DEFAULT_STEPS) * train.prompts_per_step - shortfall
        else:
            draws = max(1, round(train.epochs * sum(sizes)))

        weights = tuple(source.weight for source in config.data.train if source.weight)
        if not weights:  # unweighted sources are shuffled together, as one
            sizes = (sum(sizes),)
            weights = (1.0,)
        seed = config.seed if config.data.shuffle else None
        return cls(tuple(sizes), weights, train.prompts_per_step, draws, seed, shortfall)

    @property
    def steps(self) -> int:
        """The number of steps in the whole run."""
        return math.ceil((self.draws + self.shortfall) / self.per_step)

    def drawn_by(self, step: int) -> int:
        """Return how many examples the run has drawn by the end of `step`."""
        return min(step * self.per_step - self.shortfall, self.draws)

    def indices_at(self, step: int) -> list[int]:
        """Return the indices of the examples that `step` trains on. Steps count from 1, and the last may be short.

        Sources are interleaved by a schedule in which draw k of a source is due at time (k + 1/2) / its share of the
        weights. Each draw of the run goes to the source that is due first.
        """
        first_draw = self.drawn_by(step - 1)
        end_draw = self.drawn_by(step)
        total_weight = sum(Fraction(weight) for weight in self.weights)
        shares = [Fraction(weight) / total_weight for weight in self.weights]

        # Skip ahead instead of replaying the whole run. Every draw that is due before this time precedes `first_draw`.
        start_time = max(0, first_draw - len(shares))
        draw_counts = [max(0, math.ceil(start_time * share - Fraction(1, 2))) for share in shares]

        def due_time(source: int) -> Fraction:
            """Return the time at which a source's next draw is due."""
            return (draw_counts[source] + Fraction(1, 2)) / shares[source]

        indices = []
        for draw in range(sum(draw_counts), end_draw):
            source = min(range(len(shares)), key=due_time)
            if draw >= first_draw:
                indices.append(self._example_index(source, draw_counts[source]))
            draw_counts[source] += 1
        return indices

    def _example_index(self, source: int, draw: int) -> int:
        """Return the index, among all sources' examples, of the one that `source` gives on its draw number `draw`."""
        epoch, position = divmod(draw, self.sizes[source])
        if self.seed is not None:
            position = int(_epoch_permutation(self.sizes[source], self.seed, epoch, source)[position])
        return sum(self.sizes[:source]) + position


def image_budget_at(step: int, config: Config) -> int | None:
    """Return the most tokens that each image may take at `step`, or `None` without `data.image_token_budgets`.

    Steps count from 1, and go in rounds. Each round uses every budget once, in a new seeded order.
    """
    budgets = config.data.image_token_budgets
    if not budgets:
        return None
    round_number, position = divmod(step - 1, len(budgets))
    rng = np.random.default_rng([config.seed, round_number, 0, 1])  # the last two keep it apart from the shuffles
    return budgets[rng.permutation(len(budgets))[position]]


@lru_cache(maxsize=64)
def _epoch_permutation(size: int, seed: int, epoch: int, source: int) -> np.ndarray:
    """Return the shuffled order, `[size]`, of one source's examples in one epoch. Stored runs depend on its seeding."""
    seed_sequence = [seed, epoch, source] if source else [seed, epoch]
    return np.random.default_rng(seed_sequence).permutation(size).astype(np.uint32)
