"""What the loop asks of an engine, and the optimizer that both engines use."""

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from opsd.config.running import TrainSettings


class Engine(Protocol):
    weights: dict[str, nn.Parameter]  # those that train
    process_group: Any

    def accumulate(self, inputs: dict[str, Any], last: bool) -> Tensor:
        """One forward and one backward of the student; returns its metrics. Gradients add up over ranks."""

    def step(self, learning_rate: float) -> float:
        """Returns the gradient's norm before clipping. If that is not finite, no weight has changed."""

    def whole_weights(self) -> AbstractContextManager[None]:
        """Inside, the student runs without collective calls, so each rank can sample at its own pace."""

    def whole_state(self, name: str, key: str) -> Tensor:
        """A weight's float32 master or one of its moments. Every rank must ask for the same."""

    def restore(self, folder: Path, step: int) -> None:
        """Takes weights and moments from a universal checkpoint."""


def build_optimizer(weights: Sequence[Tensor], settings: TrainSettings) -> torch.optim.AdamW:
    """Biases and norms do not decay."""
    groups = [
        {"params": [weight for weight in weights if weight.ndim > 1], "weight_decay": settings.weight_decay},
        {"params": [weight for weight in weights if weight.ndim <= 1], "weight_decay": 0.0},
    ]
    return torch.optim.AdamW(
        [group for group in groups if group["params"]],
        lr=settings.learning_rate,
        betas=settings.adam_betas,
        eps=settings.adam_epsilon,
        fused=True,
    )


def learning_rate_at(step: int, steps: int, settings: TrainSettings) -> float:
    """Steps count from 1, and none has a rate of zero: warm-up ends at the peak, and decay ends a step past the run."""
    if step <= settings.warmup_steps:
        return settings.learning_rate * step / settings.warmup_steps
    progress = (step - 1 - settings.warmup_steps) / (steps - settings.warmup_steps)
    factors = {"constant": 1.0, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}
    return settings.learning_rate * factors[settings.lr_schedule]
