"""What the loss reports about each token, beside its gradient."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from opsd.objectives.checks import Checks
from opsd.objectives.divergence import METRICS
from opsd.types import REPORTED_TOP_K


class Probabilities(NamedTuple):
    student: Tensor  # [tokens], of the target token
    teacher: Tensor
    top_ids: Tensor  # [tokens, 5], the teacher's likeliest
    top_probabilities: Tensor

    def of(self, tokens: slice) -> "Probabilities":
        return Probabilities(*(values[tokens] for values in self))


@dataclass(frozen=True, eq=False)
class TokenStats:
    """Each tensor has an entry for each token. What needs the teacher is zero where the teacher did not score."""

    losses: dict[str, Tensor]  # by objective: the token's weighted part of the update's loss
    metrics: dict[str, Tensor]  # by the names in `METRICS`
    divergence: Tensor  # before any weight
    probabilities: Probabilities | None  # on the steps that the report explains; zero outside the groups that it shows
    means: dict[str, tuple[Tensor, int]] = field(default_factory=dict)  # further metrics, as sums and counts
    checks: Checks = field(default_factory=Checks)  # of plug-ins' values

    @classmethod
    def zeros(cls, tokens: int, objectives: Iterable[str], device: torch.device, explained: bool) -> "TokenStats":
        blank = partial(torch.zeros, tokens, dtype=torch.float64, device=device)
        probabilities = None
        if explained:
            probabilities = Probabilities(
                blank(), blank(), blank(REPORTED_TOP_K, dtype=torch.long), blank(REPORTED_TOP_K)
            )
        losses = {name: blank() for name in objectives}
        metrics = {name: blank() for name in METRICS}
        return cls(losses, metrics, blank(), probabilities)

    def __getitem__(self, tokens: slice) -> "TokenStats":
        """Return views, so that the loss can fill them in a piece at a time."""
        return replace(
            self,
            losses={name: values[tokens] for name, values in self.losses.items()},
            metrics={name: values[tokens] for name, values in self.metrics.items()},
            divergence=self.divergence[tokens],
            probabilities=self.probabilities.of(tokens) if self.probabilities else None,
        )

    def set_metric(self, name: str, values: Tensor) -> None:
        self.metrics[name][:] = values

    def add_to_mean(self, name: str, values: Tensor) -> None:
        total, count = self.means.get(name, (0, 0))
        self.means[name] = total + values.sum(dtype=torch.float64), count + values.numel()

    def log_custom(self, name: str, values: Tensor) -> None:
        """Add what a plug-in gave `batch.log` to its mean."""
        # Only a copy to a GPU is safe without waiting.
        values = values.to(self.divergence, non_blocking=self.divergence.is_cuda)
        self.add_to_mean(f"custom/{name}", values if values.ndim else values.expand_as(self.divergence))
