"""What a step asks of a training engine, how one is set up, and the optimizer and schedule that both use."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from opsd.config import TrainSettings
from opsd.distributed.sequence_parallel import SequenceGroup
from opsd.distributed.stores import Partitioned, WeightStore
from opsd.distributed.universal import MOMENTS
from opsd.distributed.world import World

# DeepSpeed's default of 5e8 elements would set aside gigabytes for even the smallest model.
# A CPU's allocator reuses blocks under 32 MB, and has the kernel clear each larger one anew.
MAX_BUCKET = {"cuda": 200_000_000, "cpu": 4_000_000}


class Engine(Protocol):
    weights: dict[str, nn.Parameter]  # those that train
    process_group: Any
    updates: int  # that the optimizer has made in the whole run

    def accumulate(self, last: bool, **inputs: Any) -> Any:
        """One forward and backward, summed over ranks. Returns what the student gives beside its loss."""

    def step(self, learning_rate: float) -> float:
        """Returns the gradient's norm before clipping. If that is not finite, no weight has changed."""

    def gathered_parameters(self, but: Collection[Tensor] = ()) -> AbstractContextManager[None]:
        """Inside, the student runs without the engine's collective calls, so each rank can work at its own pace."""

    def gathered_state(self, name: str, key: str) -> Tensor:
        """A weight's float32 master or one of its moments. Every rank must ask for the same."""

    def optimizer_state(self) -> list[Tensor] | None:
        """This rank's master weights and moments, which are all that a checkpoint reads. None if they are on disk."""

    def restore(self, folder: Path) -> None:
        """Takes weights and moments from a universal checkpoint."""

    def close(self) -> None:
        """Lets go of the student, so that its memory can be freed."""


def borrow_weights(module: nn.Module, weights: Iterable[nn.Parameter]) -> None:
    """Says that `module`'s forward reads weights which it does not own, so that ZeRO-3 gathers them for it."""
    vars(module)["borrowed_weights"] = list(weights)


def uses_deepspeed(settings: TrainSettings, ranks: int, has_launcher_options: bool) -> bool:
    """On one rank ZeRO has nothing to partition, and only copies weights and gradients. So it must be asked for."""
    is_asked_for = "zero_stage" in settings.model_fields_set or settings.offload_optimizer or has_launcher_options
    return settings.zero_stage > 0 and (ranks > 1 or is_asked_for)


def build_engine(
    student: nn.Module, settings: TrainSettings, world: World, launcher_options: Mapping[str, Any]
) -> Engine:
    # Imported here, so that stage 0 does not wait for DeepSpeed to import.
    if not uses_deepspeed(settings, world.size, bool(launcher_options)):
        from opsd.distributed.ddp import DdpEngine

        return DdpEngine(student, settings, world)
    from opsd.distributed.zero import ZeroEngine

    return ZeroEngine(student, settings, world, launcher_options)


def student_store(
    settings: TrainSettings, world: World, launcher_options: Mapping[str, Any], dtype: torch.dtype
) -> WeightStore:
    """Under ZeRO-3 the student is partitioned as it is read, in the way that its engine will expect."""
    if settings.zero_stage < 3:
        return WeightStore(world.device)
    from opsd.distributed.zero import student_partitioner

    return Partitioned(world, student_partitioner(settings, world, launcher_options, dtype))


def sharded_store(world: World, on_host: bool) -> WeightStore:
    """For a model without an engine. `on_host` keeps the shards in host memory."""
    from opsd.distributed.zero import frozen_partitioner

    return Partitioned(world, frozen_partitioner(world, on_host))


def join_sequence_group(world: World, size: int) -> World:
    """A group's ranks are neighbours, so that they share a node where they can."""
    if size == 1:
        return world
    from opsd.distributed.zero import start_deepspeed  # slow to import

    start_deepspeed(world)
    group, _ = torch.distributed.new_subgroups(size)
    return replace(world, sequence_group=SequenceGroup(world.rank % size, size, group, world.device))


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


def state_tensors(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    return [each for master, state in optimizer.state.items() for each in (master, *(state[key] for key in MOMENTS))]


def learning_rate_at(step: int, steps: int, settings: TrainSettings) -> float:
    """Steps count from 1, and none has a rate of zero: warm-up ends at the peak, and decay ends a step past the run."""
    if step <= settings.warmup_steps:
        return settings.learning_rate * step / settings.warmup_steps
    progress = (step - 1 - settings.warmup_steps) / (steps - settings.warmup_steps)
    factors = {"constant": 1.0, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}
    return settings.learning_rate * factors[settings.lr_schedule]
