"""What the loss reports about each token, beside its gradient."""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from opsd.objectives.divergence import METRICS
from opsd.types import Weights

_TOP_TOKENS = 5


class Probabilities(NamedTuple):
    student: Tensor  # [tokens], of the target token
    teacher: Tensor
    top_ids: Tensor  # [tokens, 5], the teacher's likeliest
    top_probabilities: Tensor


@dataclass(frozen=True, eq=False)
class TokenStats:
    """Each tensor has an entry for each token. What needs the teacher is zero where the teacher did not score."""

    losses: dict[str, Tensor]  # by objective: the token's weighted part of the step's loss
    metrics: dict[str, Tensor]  # by the names in `METRICS`
    divergence: Tensor  # before any weight
    probabilities: Probabilities | None  # on the steps that the report explains

    @classmethod
    def zeros(cls, tokens: int, device: torch.device, explained: bool) -> "TokenStats":
        blank = partial(torch.zeros, tokens, dtype=torch.float64, device=device)
        top_ids = blank(_TOP_TOKENS, dtype=torch.long)
        probabilities = Probabilities(blank(), blank(), top_ids, blank(_TOP_TOKENS)) if explained else None
        losses, metrics = ({name: blank() for name in names} for names in (Weights._fields, METRICS))
        return cls(losses, metrics, blank(), probabilities)

    def __getitem__(self, tokens: slice) -> "TokenStats":
        """Views, so that the loss can fill them in a chunk at a time."""
        losses, metrics = ({name: each[tokens] for name, each in part.items()} for part in (self.losses, self.metrics))
        probabilities = Probabilities(*(each[tokens] for each in self.probabilities)) if self.probabilities else None
        return TokenStats(losses, metrics, self.divergence[tokens], probabilities)
