"""The per-token losses and metrics that the loss reports alongside its gradient."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from opsd.objectives.checks import DeferredChecks
from opsd.objectives.divergence import DIVERGENCE_METRICS
from opsd.types import REPORTED_TOP_K


class Probabilities(NamedTuple):
    """The probabilities that the report shows for each token."""

    student: Tensor  # [tokens], the student's probability of the sampled id
    teacher: Tensor  # [tokens], the teacher's probability of it
    top_ids: Tensor  # [tokens, REPORTED_TOP_K], the teacher's likeliest ids
    top_probabilities: Tensor  # [tokens, REPORTED_TOP_K], the teacher's probabilities of those

    def select(self, tokens: slice) -> "Probabilities":
        """Return views of all four tensors for a slice of the tokens."""
        return Probabilities(*(values[tokens] for values in self))


@dataclass(frozen=True, eq=False)
class TokenStats:
    """The losses and metrics of each token of a micro-batch. Those that need a teacher are zero where none scored.

    Attributes:
        losses: [tokens] for each objective, each token's weighted contribution to the update's loss.
        metrics: [tokens] for each name in `DIVERGENCE_METRICS`.
        divergence: [tokens], the divergence from the teacher, before any weights.
        probabilities: Set on the steps that the report shows in detail. They are zero outside the groups that it shows.
        means: A (sum, count) pair for each further metric, such as those that plug-ins log.
        checks: The pending checks of plug-ins' values.
    """

    losses: dict[str, Tensor]
    metrics: dict[str, Tensor]
    divergence: Tensor
    probabilities: Probabilities | None
    means: dict[str, tuple[Tensor, int]] = field(default_factory=dict)
    checks: DeferredChecks = field(default_factory=DeferredChecks)

    @classmethod
    def zeros(cls, tokens: int, objectives: Iterable[str], device: torch.device, explained: bool) -> "TokenStats":
        """Allocate zeroed statistics for the loss to fill in. With `explained`, they include `probabilities`."""
        zeros = partial(torch.zeros, dtype=torch.float64, device=device)
        probabilities = None
        if explained:
            probabilities = Probabilities(
                student=zeros(tokens),
                teacher=zeros(tokens),
                top_ids=zeros(tokens, REPORTED_TOP_K, dtype=torch.long),
                top_probabilities=zeros(tokens, REPORTED_TOP_K),
            )
        return cls(
            losses={name: zeros(tokens) for name in objectives},
            metrics={name: zeros(tokens) for name in DIVERGENCE_METRICS},
            divergence=zeros(tokens),
            probabilities=probabilities,
        )

    def __getitem__(self, tokens: slice) -> "TokenStats":
        """Return views for a slice of the tokens, so that writing to them fills in this object."""
        return replace(
            self,
            losses={name: values[tokens] for name, values in self.losses.items()},
            metrics={name: values[tokens] for name, values in self.metrics.items()},
            divergence=self.divergence[tokens],
            probabilities=self.probabilities.select(tokens) if self.probabilities else None,
        )

    def set_metric(self, name: str, values: Tensor) -> None:
        """Store the [tokens] values of one of `DIVERGENCE_METRICS`."""
        self.metrics[name][:] = values

    def add_to_mean(self, name: str, values: Tensor) -> None:
        """Add values to the running sum and count of a metric that is reported only as a mean."""
        total, count = self.means.get(name, (0, 0))
        new_total = total + values.sum(dtype=torch.float64)
        self.means[name] = (new_total, count + values.numel())

    def log_custom(self, name: str, values: Tensor) -> None:
        """Add the values that a plug-in passed to `batch.log` to the mean `custom/NAME`.

        A scalar counts once for each token.
        """
        # A non-blocking copy is safe only towards a GPU.
        values = values.to(self.divergence, non_blocking=self.divergence.is_cuda)
        if values.ndim == 0:
            values = values.expand_as(self.divergence)
        self.add_to_mean(f"custom/{name}", values)
