"""What the training engines and `ReplicatedOptimizer` build on: AdamW, clipping and the learning-rate schedule."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from opsd.config import TrainSettings
from opsd.distributed.universal import MOMENTS

# The maximum number of elements in a bucket of gradients that ZeRO reduces at once, by device type.
# DeepSpeed's default of 5e8 would reserve gigabytes for even the smallest model.
# A CPU's allocator reuses blocks under 32 MB, and has the kernel clear each larger one anew.
MAX_BUCKET_ELEMENTS = {"cuda": 200_000_000, "cpu": 4_000_000}


def build_optimizer(weights: Sequence[Tensor], settings: TrainSettings) -> torch.optim.AdamW:
    """Build a fused AdamW over the weights, without weight decay on one-dimensional ones such as biases and norms."""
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


def clipping_factor(norm: float, max_norm: float) -> float:
    """Return the factor by which torch and DeepSpeed scale a gradient of this norm. A `max_norm` of 0 is no limit."""
    if not max_norm:
        return 1.0
    return min(1.0, max_norm / (norm + 1e-6))


def state_tensors(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    """Return each of an Adam optimizer's parameters, followed by its two moments, in one flat list."""
    tensors = []
    for master, state in optimizer.state.items():
        tensors.append(master)
        tensors += [state[key] for key in MOMENTS]
    return tensors


def learning_rate_at(step: int, steps: int, settings: TrainSettings) -> float:
    """Return the learning rate of a `step`, counted from 1, in a run of `steps`: a linear warm-up, then the schedule.

    No step has a rate of zero: the warm-up ends at the peak, and the decay would reach zero one step after the run.
    """
    if step <= settings.warmup_steps:
        return settings.learning_rate * step / settings.warmup_steps
    progress = (step - 1 - settings.warmup_steps) / (steps - settings.warmup_steps)
    factors = {"constant": 1.0, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}
    return settings.learning_rate * factors[settings.lr_schedule]
