"""What the loss reports about each token, beside its gradient."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opsd.errors import UserError
from opsd.objectives.divergence import METRICS
from opsd.types import LIKELIEST


class Probabilities(NamedTuple):
    student: Tensor  # [tokens], of the target token
    teacher: Tensor
    top_ids: Tensor  # [tokens, 5], the teacher's likeliest
    top_probabilities: Tensor


@dataclass(frozen=True, eq=False)
class TokenStats:
    """Each tensor has an entry for each token. What needs the teacher is zero where the teacher did not score."""

    losses: dict[str, Tensor]  # by objective: the token's weighted part of the update's loss
    metrics: dict[str, Tensor]  # by the names in `METRICS`
    divergence: Tensor  # before any weight
    probabilities: Probabilities | None  # on the steps that the report explains
    means: dict[str, tuple[Tensor, int]] = field(default_factory=dict)  # further metrics, as sums and counts

    @classmethod
    def zeros(cls, tokens: int, objectives: Iterable[str], device: torch.device, explained: bool) -> "TokenStats":
        blank = partial(torch.zeros, tokens, dtype=torch.float64, device=device)
        top_ids = blank(LIKELIEST, dtype=torch.long)
        probabilities = Probabilities(blank(), blank(), top_ids, blank(LIKELIEST)) if explained else None
        losses, metrics = ({name: blank() for name in names} for names in (objectives, METRICS))
        return cls(losses, metrics, blank(), probabilities)

    def __getitem__(self, tokens: slice) -> "TokenStats":
        """Views, so that the loss can fill them in a chunk at a time."""
        losses, metrics = ({name: each[tokens] for name, each in part.items()} for part in (self.losses, self.metrics))
        probabilities = Probabilities(*(each[tokens] for each in self.probabilities)) if self.probabilities else None
        divergence = self.divergence[tokens]
        return replace(self, losses=losses, metrics=metrics, divergence=divergence, probabilities=probabilities)

    def set_metric(self, name: str, values: Tensor) -> None:
        self.metrics[name][:] = values

    def add_to_mean(self, name: str, values: Tensor) -> None:
        total, count = self.means.get(name, (0, 0))
        self.means[name] = total + values.sum(dtype=torch.float64), count + values.numel()

    def log_custom(self, name: str, given: Any) -> None:
        """A plug-in's `batch.log`."""
        values = torch.as_tensor(given).detach().to(self.divergence)
        if not values.isfinite().all():
            raise UserError(f"its metric {name} is NaN or infinite")
        self.add_to_mean(f"custom/{name}", values if values.ndim else values.expand_as(self.divergence))
