"""This process's place among the ranks, and what they tell each other."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import psutil
import torch
import torch.distributed as dist

from opsd.errors import UserError
from opsd.teacher.placement import Topology

T = TypeVar("T")


@dataclass(frozen=True)
class World:
    rank: int
    size: int
    local_rank: int
    topology: Topology
    host_group: Any  # gloo, so that plans and metrics never wait on a GPU

    @property
    def device(self) -> torch.device:
        return self.topology.students[self.local_rank]

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, group=self.host_group)
        return values

    def share_of(self, items: Sequence[T]) -> Sequence[T]:
        """This rank's run of `items`. A run, because neighbouring rows often have the same image."""
        return items[len(items) * self.rank // self.size : len(items) * (self.rank + 1) // self.size]

    @contextmanager
    def together(self) -> Iterator[None]:
        """A `UserError` on one rank is raised on all. The block itself must make no collective call."""
        failure = None
        try:
            yield
        except UserError as error:
            failure = str(error)
        for message in self.gather(failure):
            if message is not None:
                raise UserError(message)


def join_world() -> World:
    """Starts the process group from the launcher's variables. Without a launcher, the world is this process."""
    size, rank = int(os.environ.get("WORLD_SIZE", 1)), int(os.environ.get("RANK", 0))
    local_rank = int(os.environ.get("LOCAL_RANK", 0))
    cpu_asked = os.environ.get("ACCELERATE_USE_CPU", "").lower() == "true"
    gpus = 0 if cpu_asked else torch.cuda.device_count()
    stated_local_size = int(os.environ.get("LOCAL_WORLD_SIZE", 0))
    local_size = stated_local_size or max(local_rank + 1, min(size, gpus or size))
    if 0 < gpus < local_size:
        raise UserError(f"The launcher started {local_size} ranks on a node with {gpus} visible GPU(s).")
    students = tuple(torch.device("cuda", index) if gpus else torch.device("cpu") for index in range(local_size))

    # DeepSpeed reads these, and would otherwise look for MPI or choose another device.
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(size), LOCAL_RANK=str(local_rank))
    os.environ["DS_ACCELERATOR"] = "cuda" if gpus else "cpu"
    if gpus:
        torch.cuda.set_device(students[local_rank])
        # cuDNN's attention plans anew for every new length, and packing and sampling seldom repeat one.
        torch.backends.cuda.enable_cudnn_sdp(False)
    if size in (1, stated_local_size) and os.uname().sysname == "Linux":
        # One node needs no port on the network, nor a host name that resolves.
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    store = dist.HashStore() if size == 1 else None
    dist.init_process_group("nccl" if gpus else "gloo", store=store, rank=rank, world_size=size)
    host_group = dist.new_group(backend="gloo") if gpus and size > 1 else None
    return World(rank, size, local_rank, Topology(gpus, students), host_group)


def cpu_threads(world: World, environment: Mapping[str, str]) -> int:
    """For a rank that runs a model on the CPU. Launchers allow a rank one thread unless they are told otherwise."""
    launched = "ACCELERATE_MIXED_PRECISION" in environment or "TORCHELASTIC_RUN_ID" in environment
    if not launched or environment.get("OMP_NUM_THREADS", "1") != "1":
        return torch.get_num_threads()
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, min(allowed, psutil.cpu_count(logical=False) or allowed) // len(world.topology.students))


def leave_world() -> None:
    dist.destroy_process_group()
