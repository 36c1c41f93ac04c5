"""Collates a micro-batch for the loss, token by token."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import torch
from torch import Tensor

from opsd.batching import dummy_sequence, pack
from opsd.config import Config
from opsd.types import Completion, Example, Group, PackedSequence, PrefixCache, Weights


@dataclass(frozen=True, eq=False)
class Targets:
    """The tokens that the teacher scores come first, in its order."""

    ids: Tensor  # [tokens]
    weights: dict[str, Tensor]  # [tokens] for each objective
    temperatures: Tensor  # [tokens], of the log-probability that a reward or a reference acts on
    rlsd_lambda: float = 0.0
    uses_log_probabilities: bool = False  # whether any weight but `distil` is set
    explained: bool = False  # whether the loss also reports probabilities, for the run's report

    def __getitem__(self, tokens: slice) -> Self:
        return self._map(lambda tensor: tensor[tokens])

    def to(self, device: torch.device) -> Self:
        return self._map(lambda tensor: tensor.to(device))

    def _map(self, change: Callable[[Tensor], Tensor]) -> Self:
        weights = {name: change(each) for name, each in self.weights.items()}
        return replace(self, ids=change(self.ids), weights=weights, temperatures=change(self.temperatures))


class TokenOrigin(NamedTuple):
    """Where a target token comes from."""

    example: Example
    completion: Completion
    position: int
    weights: Weights


def collate(
    batch: Sequence[Group], step: int, config: Config, prefix_cache: PrefixCache | None = None
) -> tuple[PackedSequence, Targets, list[TokenOrigin]]:
    """The student's sequence, whose outputs are in the order of the targets. An empty batch gives a dummy token."""
    if not batch:
        dummy = Targets(torch.zeros(1, dtype=torch.long), _by_objective([Weights()]), torch.ones(1))
        return dummy_sequence(), dummy, []
    tokens = [
        TokenOrigin(group.example, completion, position, weights)
        for group in batch
        for completion, weights in zip(group.completions, group.weights, strict=True)
        for position in range(len(completion))
    ]
    order = _scored_first([token.weights.needs_teacher for token in tokens])
    origins = [tokens[index] for index in order]
    weights = [origin.weights for origin in origins]
    targets = Targets(
        ids=torch.tensor([origin.completion[origin.position] for origin in origins]),
        weights=_by_objective(weights),
        temperatures=torch.tensor([_temperature(each, config) for each in weights]),
        rlsd_lambda=config.loss.rlsd_lambda * max(0.0, 1 - (step - 1) / config.loss.rlsd_steps),
        uses_log_probabilities=any(each.grpo or each.sft or each.rlsd for each in set(weights)),
    )
    packed = pack([(group.student, group.completions) for group in batch], prefix_cache)
    scored = [weights.needs_teacher for group in batch for weights in group.weights]
    samples = tuple(packed.samples[index] for index in _scored_first(scored))
    return replace(packed, logits_indices=packed.logits_indices[order], samples=samples), targets, origins


def for_teacher(batch: Sequence[Group]) -> list[Group]:
    """Only the completions that some objective needs the teacher for."""
    scored = (group.part([n for n, weights in enumerate(group.weights) if weights.needs_teacher]) for group in batch)
    return [group for group in scored if group.completions]


def _scored_first(scored: Sequence[bool]) -> list[int]:
    return sorted(range(len(scored)), key=lambda index: not scored[index])


def _by_objective(weights: Sequence[Weights]) -> dict[str, Tensor]:
    return dict(zip(Weights._fields, torch.tensor(weights, dtype=torch.float32).T, strict=True))


def _temperature(weights: Weights, config: Config) -> float:
    """A policy gradient must use the distribution that was sampled from. A reference answer was not sampled."""
    return 1.0 if weights.sft else config.rollout.temperature or 1.0
