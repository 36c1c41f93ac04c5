"""The `Engine` protocol of training, and the choice and set-up of an engine and of its weights' storage.

DeepSpeed is slow to import, so `zero.py` is imported only where a run needs it.
"""

from collections.abc import Collection, Iterable, Mapping
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from opsd.config import TrainSettings
from opsd.distributed.sequence_parallel import SequenceGroup
from opsd.distributed.stores import PartitionedStore, WeightStore
from opsd.distributed.world import World


class Engine(Protocol):
    """The student together with its optimizer, under DDP or DeepSpeed's ZeRO.

    Attributes:
        weights: The student's trainable parameters, by name.
        process_group: The group over which DeepSpeed reduces gradients, or None for the default group.
        updates: The number of optimizer steps in the whole run, including those before a resume.
    """

    weights: dict[str, nn.Parameter]
    process_group: Any
    updates: int

    def accumulate(self, last: bool, **inputs: Any) -> Any:
        """Run one micro-batch's forward and backward pass, and return the statistics that come with its loss.

        The gradients are summed over micro-batches and ranks, and not averaged. `last` marks an update's final
        micro-batch, and `inputs` are passed to the student.
        """

    def step(self, learning_rate: float, outside_norm: float = 0.0) -> float:
        """Clip the accumulated gradients, take an optimizer step, and return the gradient norm before clipping.

        `outside_norm` is the gradient norm of parameters that train outside the engine, and counts towards the total.
        If the result is not finite, no weight has changed.
        """

    def gathered_parameters(self, but: Collection[Tensor] = ()) -> AbstractContextManager[None]:
        """Return a context in which every rank has all of the student's parameters, except those in `but`.

        Inside it the student runs without the engine's collective calls, so each rank can work at its own pace.
        """

    def gathered_state(self, name: str, key: str) -> Tensor:
        """Return the whole float32 master of the weight `name` if `key` is `MASTER`, and otherwise that Adam moment.

        Every rank must call this with the same arguments.
        """

    def optimizer_state(self) -> list[Tensor] | None:
        """Return this rank's master weights and Adam moments, or None if they are offloaded to disk.

        They are not copies, and are all of the engine's state that goes into a checkpoint.
        """

    def restore(self, folder: Path) -> None:
        """Load the weights, the Adam moments and the number of updates from a universal checkpoint."""

    def close(self) -> None:
        """Drop the engine's references to the student, so that its memory can be freed."""


def declare_external_weights(module: nn.Module, weights: Iterable[nn.Parameter]) -> None:
    """Declare that `module`'s forward pass uses `weights` of another module, so that ZeRO-3 gathers them for it.

    `ZeroEngine` registers them with DeepSpeed as external parameters.
    """
    vars(module)["borrowed_weights"] = list(weights)


def uses_deepspeed(settings: TrainSettings, ranks: int, has_launcher_options: bool) -> bool:
    """Return whether a run trains under DeepSpeed's ZeRO, rather than under plain DDP.

    On one rank ZeRO has nothing to partition, and only adds copies of weights and gradients. So there it is used only
    if the settings or the launcher ask for it explicitly.
    """
    is_requested = "zero_stage" in settings.model_fields_set or settings.offload_optimizer or has_launcher_options
    return settings.zero_stage > 0 and (ranks > 1 or is_requested)


def build_engine(
    student: nn.Module, settings: TrainSettings, world: World, launcher_options: Mapping[str, Any]
) -> Engine:
    """Wrap the student in a `ZeroEngine` or a `DdpEngine`. `launcher_options` are the launcher's DeepSpeed options."""
    if not uses_deepspeed(settings, world.size, bool(launcher_options)):
        from opsd.distributed.ddp import DdpEngine

        return DdpEngine(student, settings, world)
    from opsd.distributed.zero import ZeroEngine

    return ZeroEngine(student, settings, world, launcher_options)


def student_store(
    settings: TrainSettings, world: World, launcher_options: Mapping[str, Any], dtype: torch.dtype
) -> WeightStore:
    """Return the store that the student's weights are loaded into.

    Under ZeRO-3 it partitions each weight as it is loaded, in the way that the engine will expect. Otherwise it puts
    them whole on this rank's device.
    """
    if settings.zero_stage < 3:
        return WeightStore(world.device)
    from opsd.distributed.zero import student_partitioner

    return PartitionedStore(world, student_partitioner(settings, world, launcher_options, dtype))


def sharded_store(world: World, on_host: bool) -> WeightStore:
    """Return a store that partitions a frozen model's weights over the ranks, in host memory if `on_host`."""
    from opsd.distributed.zero import frozen_partitioner

    return PartitionedStore(world, frozen_partitioner(world, on_host))


def join_sequence_group(world: World, size: int) -> World:
    """Split the ranks into sequence-parallel groups of `size`, and return the world with this rank's group.

    Every rank must call this. A group has consecutive ranks, so that they share a node where they can.
    """
    if size == 1:
        return world
    from opsd.distributed.zero import start_deepspeed

    start_deepspeed(world)
    process_group, _ = torch.distributed.new_subgroups(size)
    sequence_group = SequenceGroup(world.rank % size, size, process_group, world.device)
    return replace(world, sequence_group=sequence_group)
