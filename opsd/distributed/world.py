"""This process's place among the ranks, their collective calls, and the set-up of the process group."""

import atexit
import os
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, TypeVar

import psutil
import torch
import torch.distributed as dist

from opsd.distributed.gloo import gloo_interface
from opsd.distributed.sequence_parallel import NO_SEQUENCE_PARALLELISM, SequenceGroup
from opsd.distributed.shards import OtherRankFailed, ShardGatherer
from opsd.distributed.torch_settings import set_up_torch
from opsd.errors import SharedError, SharedOutOfMemory, UserError, first_line, is_out_of_memory
from opsd.signals import Stopped, StopRequest, has_launcher

T = TypeVar("T")

# The environment variables that a run sets for its libraries.
_RUN_VARIABLES = (
    "RANK",
    "WORLD_SIZE",
    "LOCAL_RANK",
    "DS_ACCELERATOR",
    "GLOO_SOCKET_IFNAME",
    "ACCELERATE_USE_DEEPSPEED",
)


@dataclass(frozen=True)
class Topology:
    """The devices of one node."""

    gpus: int  # the number of visible GPUs, including any that no rank trains on
    students: tuple[torch.device, ...]  # the device of each local rank's student


@dataclass(frozen=True)
class World:
    """One rank's view of a distributed run. Every rank must call the methods that communicate, in the same order.

    Attributes:
        rank: This process's global rank.
        size: The number of ranks on all nodes.
        local_rank: This process's rank within its node.
        topology: The devices of this node.
        host_group: The gloo group for Python objects, so that they never wait for a GPU. None is the default group.
        stop: This process's record of a signal that asks the run to stop.
        sequence_group: This rank and those with which it splits each sequence.
        shards: The gatherer of partitioned weights.
    """

    rank: int
    size: int
    local_rank: int
    topology: Topology
    host_group: Any
    stop: StopRequest = field(default_factory=StopRequest)
    sequence_group: SequenceGroup = NO_SEQUENCE_PARALLELISM
    shards: ShardGatherer = field(default_factory=ShardGatherer)

    @property
    def device(self) -> torch.device:
        """The device on which this rank's student runs."""
        return self.topology.students[self.local_rank]

    @property
    def is_main(self) -> bool:
        """Whether this is rank 0."""
        return self.rank == 0

    @property
    def dp_rank(self) -> int:
        """The data-parallel rank, which all ranks of a sequence-parallel group have in common."""
        return self.rank // self.sequence_group.size

    @property
    def dp_size(self) -> int:
        """The number of data-parallel ranks, counting each sequence-parallel group as one."""
        return self.size // self.sequence_group.size

    def all_gather(self, value: T) -> list[T]:
        """Gather a picklable value from every rank, and return the list, in the order of the ranks, on all of them."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, group=self.host_group)
        return values

    def all_gather_dp(self, value: T) -> list[T]:
        """Gather one value per data-parallel rank, which is that of the first rank of each sequence-parallel group."""
        return self.all_gather(value)[:: self.sequence_group.size]

    def merge_dp(self, local_items: Mapping[int, T]) -> dict[int, T]:
        """Merge the dictionaries of all data-parallel ranks into one, on every rank.

        It is sorted by key, so that a sum over it rounds alike however the work was divided among ranks.
        """
        merged: dict[int, T] = {}
        for rank_items in self.all_gather_dp(local_items):
            merged.update(rank_items)
        return {key: merged[key] for key in sorted(merged)}

    def all_reduce(self, tensor: torch.Tensor) -> None:
        """Replace a tensor, on any device, by its sum over all ranks."""
        if self.size > 1:
            total = tensor.to(self.device).contiguous()
            dist.all_reduce(total)
            tensor.copy_(total)

    def broadcast(self, tensor: torch.Tensor) -> None:
        """Overwrite a tensor, on any device, with the values that it has on the main rank."""
        if self.size > 1:
            values = tensor.detach().to(self.device).contiguous()
            dist.broadcast(values, 0)
            # Write only if something changed, since an expanded constant cannot be written to.
            if not torch.equal(tensor, values.to(tensor.device)):
                tensor.detach().copy_(values)

    def shard(self, items: Sequence[T]) -> Sequence[T]:
        """Return this data-parallel rank's slice of `items`, contiguous since neighbours often share an image."""
        start = len(items) * self.dp_rank // self.dp_size
        end = len(items) * (self.dp_rank + 1) // self.dp_size
        return items[start:end]

    @contextmanager
    def sync_errors(self) -> Iterator[None]:
        """Raise on every rank any `UserError`, out-of-memory error or `Stopped` that the block raises on one of them.

        The ranks can then fail together and still save a checkpoint. If several fail, the lowest rank's error is
        raised. The block itself must make no collective call, except for gathers through `shards`.
        """
        failure: BaseException | None = None
        has_other_rank_failed = False
        try:
            yield
        except UserError as error:
            failure = error.with_traceback(None) if isinstance(error, SharedError) else SharedError(str(error))
        except Stopped as stop:
            failure = Stopped(stop.signal)
        except OtherRankFailed:
            has_other_rank_failed = True
        except (MemoryError, RuntimeError) as error:
            if not is_out_of_memory(error):
                raise
            traceback.clear_frames(error.__traceback__)  # frees their tensors, since saving a checkpoint needs memory
            failure = SharedOutOfMemory(first_line(error))

        if not has_other_rank_failed:  # otherwise the gathers have already ended on every rank
            self.shards.finish(has_failed=failure is not None)
        for rank_failure in self.all_gather(failure):
            if rank_failure is not None:
                raise rank_failure

    @contextmanager
    def interruptible(self) -> Iterator[None]:
        """Run a block under `sync_errors`, and also let a signal to stop the run interrupt it at any point."""
        with self.sync_errors(), self.stop.interrupting():
            yield

    def sampling(self) -> AbstractContextManager[None]:
        """Return the context in which to sample: errors are raised on all ranks, and a stop interrupts if that is safe.

        It is not safe under sequence parallelism, where the ranks of a group wait for each other while they sample.
        """
        return self.interruptible() if self.sequence_group.size == 1 else self.sync_errors()

    def barrier(self) -> None:
        """Block until every rank has called this."""
        self.all_gather(None)

    def set_timeout(self, seconds: float, engine_group: Any) -> None:
        """Set the timeout of all later collective calls, in this world's process groups and in `engine_group`."""
        # torch 2.11 has only the private function.
        set_timeout = getattr(dist, "set_timeout", None) or dist.distributed_c10d._set_pg_timeout
        default_group = None
        for group in (default_group, self.host_group, self.sequence_group.process_group, engine_group):
            set_timeout(timedelta(seconds=seconds), group)

    def stop_if_asked(self) -> None:
        """Raise `Stopped` on every rank if any of them has received a signal to stop."""
        for signal in self.all_gather(self.stop.signal):
            if signal:
                raise Stopped(signal)

    def run_on_main(self, task: Callable[[], T]) -> T:
        """Run `task` on the main rank alone, and return its result, or raise its `UserError`, on every rank."""
        with self.sync_errors():
            result: Any = task() if self.is_main else None
        return self.all_gather(result)[0]


def join_world(cleanup: ExitStack | None = None) -> World:
    """Start the process group from the launcher's environment variables, and set torch up for this rank's device.

    Without a launcher, the world is this one process. Closing `cleanup` restores torch's settings. A command needs no
    `cleanup`, since its process ends.
    """
    size = int(os.environ.get("WORLD_SIZE", 1))
    rank = int(os.environ.get("RANK", 0))
    if dist.is_initialized():  # by the script that calls `opsd.train`, or by its earlier call
        size = dist.get_world_size()
        rank = dist.get_rank()
    local_rank = int(os.environ.get("LOCAL_RANK", 0))
    launcher_local_size = int(os.environ.get("LOCAL_WORLD_SIZE", 0))  # 0 if the launcher does not say
    topology = _node_topology(size, local_rank, launcher_local_size)
    has_gpus = topology.gpus > 0
    device = topology.students[local_rank]

    # DeepSpeed reads these, and would otherwise look for MPI or choose another device.
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(size), LOCAL_RANK=str(local_rank))
    os.environ["DS_ACCELERATOR"] = "cuda" if has_gpus else "cpu"
    if has_gpus:
        torch.cuda.set_device(device)
    set_up_torch(device, cleanup or ExitStack())

    uses_gloo = size > 1 or not has_gpus
    if uses_gloo:
        interface = gloo_interface(os.environ, is_single_node=size in (1, launcher_local_size))
        if interface:
            os.environ["GLOO_SOCKET_IFNAME"] = interface
    if not dist.is_initialized():
        store = dist.HashStore() if size == 1 else None  # a single process needs no address to meet at
        dist.init_process_group("nccl" if has_gpus else "gloo", store=store, rank=rank, world_size=size)
    host_group = dist.new_group(backend="gloo") if has_gpus and size > 1 else None
    return World(rank, size, local_rank, topology, host_group)


def _node_topology(world_size: int, local_rank: int, launcher_local_size: int) -> Topology:
    """Assign a GPU to each rank of this node, or the CPU if there are no GPUs or the launcher asks for it.

    If `launcher_local_size` is 0, the number of local ranks is guessed. Raises a `UserError` if there are too few GPUs.
    """
    wants_cpu = os.environ.get("ACCELERATE_USE_CPU", "").lower() == "true"
    num_gpus = 0 if wants_cpu else torch.cuda.device_count()
    local_size = launcher_local_size
    if not local_size:
        ranks_that_fit = min(world_size, num_gpus) if num_gpus else world_size
        local_size = max(local_rank + 1, ranks_that_fit)
    if 0 < num_gpus < local_size:
        raise UserError(f"The launcher started {local_size} ranks on a node with {num_gpus} visible GPU(s).")
    if not num_gpus:
        return Topology(num_gpus, (torch.device("cpu"),) * local_size)
    return Topology(num_gpus, tuple(torch.device("cuda", index) for index in range(local_size)))


def single_process_world() -> World:
    """Return a world of one CPU rank, for a command that trains nothing. It needs no process group and no GPU."""
    topology = Topology(gpus=0, students=(torch.device("cpu"),))
    return World(rank=0, size=1, local_rank=0, topology=topology, host_group=None)


def set_cpu_threads(setting: int | None, world: World, *other_devices: torch.device) -> None:
    """Set torch's number of threads to `setting`, which is `train.cpu_threads`, or else to this rank's share of cores.

    Without the setting, nothing changes unless the student's device or one of `other_devices` is the CPU.
    """
    if setting:
        torch.set_num_threads(setting)
    elif any(device.type == "cpu" for device in (world.device, *other_devices)):
        torch.set_num_threads(cpu_threads(world, os.environ))


def cpu_threads(world: World, environment: Mapping[str, str]) -> int:
    """Return the number of threads for a rank that runs a model on the CPU.

    Launchers limit each rank to one thread by default. In that case the node's physical cores are divided among its
    ranks. Otherwise torch's current number stands.
    """
    if not has_launcher(environment) or environment.get("OMP_NUM_THREADS", "1") != "1":
        return torch.get_num_threads()
    allowed_cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    physical_cores = psutil.cpu_count(logical=False) or allowed_cpus
    num_local_ranks = len(world.topology.students)
    return max(1, min(allowed_cpus, physical_cores) // num_local_ranks)


def leave_world() -> None:
    """Destroy the process group, and DeepSpeed's cached copy of it, so that a later run can start a new one."""
    if dist.is_initialized():
        dist.destroy_process_group()
    deepspeed_groups = sys.modules.get("deepspeed.utils.groups")
    if deepspeed_groups:
        vars(deepspeed_groups)["_WORLD_GROUP"] = None


@contextmanager
def temporary_world() -> Iterator[World]:
    """Join the world for one run inside a user's program, which may go on to another run or to other work.

    The environment variables and torch's settings are restored afterwards, even if joining fails.
    """
    starts_process_group = not dist.is_initialized()
    with ExitStack() as cleanup:
        original_variables = {name: os.environ.get(name) for name in _RUN_VARIABLES}
        cleanup.callback(_restore_environment, original_variables)
        world = join_world(cleanup)
        if world.size == 1 and starts_process_group:
            cleanup.callback(leave_world)
        else:
            # A launcher's ranks can rendezvous only once, so their group stays, with its default timeout restored.
            cleanup.callback(world.set_timeout, dist.default_pg_timeout.total_seconds(), None)
        yield world
        # This is skipped after a failure, when leaving could wait for ranks that are still at work.
        if world.size > 1 and starts_process_group:
            atexit.register(leave_world)


def _restore_environment(values: Mapping[str, str | None]) -> None:
    """Set environment variables to the given values, and unset those whose value is None."""
    for name, value in values.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
