"""Lays a micro-batch out for the loss, token by token."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import torch
from torch import Tensor

from opsd.batching.packing import filler_row, pack
from opsd.config.schema import Config
from opsd.types import Completion, Example, Group, PackedRow, Prompt, Weights


@dataclass(frozen=True, eq=False)
class Targets:
    """The tokens that the teacher scores come first, in its order."""

    ids: Tensor  # [tokens]
    weights: Tensor  # [tokens, the fields of Weights]
    temperatures: Tensor  # [tokens], of the log-probability that a reward or a reference acts on
    rlsd_lambda: float = 0.0
    uses_log_probabilities: bool = False  # whether any weight but `distil` is set
    explained: bool = False  # whether the loss also reports probabilities, for the run's report

    def __getitem__(self, tokens: slice) -> Self:
        return replace(self, ids=self.ids[tokens], weights=self.weights[tokens], temperatures=self.temperatures[tokens])

    def to(self, device: torch.device) -> Self:
        ids, weights, temperatures = (each.to(device) for each in (self.ids, self.weights, self.temperatures))
        return replace(self, ids=ids, weights=weights, temperatures=temperatures)


class Place(NamedTuple):
    """Where a target token comes from."""

    example: Example
    completion: Completion
    position: int
    weights: Weights


def lay_out(
    batch: Sequence[Group], step: int, config: Config, earlier: Sequence[Prompt] = ()
) -> tuple[PackedRow, Targets, list[Place]]:
    """The student's row, read in the order of its targets. An empty batch gives filler, whose token has no place."""
    if not batch:
        return filler_row(), Targets(torch.zeros(1, dtype=torch.long), torch.zeros(1, 4), torch.ones(1)), []
    tokens = [
        Place(group.example, completion, position, weights)
        for group in batch
        for completion, weights in zip(group.completions, group.weights, strict=True)
        for position in range(len(completion))
    ]
    order = sorted(range(len(tokens)), key=lambda index: not tokens[index].weights.needs_teacher)
    places = [tokens[index] for index in order]
    weights = [place.weights for place in places]
    targets = Targets(
        ids=torch.tensor([place.completion[place.position] for place in places]),
        weights=torch.tensor(weights, dtype=torch.float32),
        temperatures=torch.tensor([_temperature(each, config) for each in weights]),
        rlsd_lambda=config.loss.rlsd_lambda * max(0.0, 1 - (step - 1) / config.loss.rlsd_steps),
        uses_log_probabilities=any(any(each[1:]) for each in set(weights)),
    )
    row = pack([(group.student, group.completions) for group in batch], earlier)
    return replace(row, read_at=row.read_at[order]), targets, places


def for_teacher(batch: Sequence[Group]) -> list[Group]:
    scored = (group.part([n for n, weights in enumerate(group.weights) if weights.needs_teacher]) for group in batch)
    return [group for group in scored if group.completions]


def _temperature(weights: Weights, config: Config) -> float:
    """A policy gradient is of the distribution that was sampled."""
    return 1.0 if weights.sft else config.rollout.temperature or 1.0
