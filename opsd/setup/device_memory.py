"""How much of its devices' memory a job may plan for."""

import logging
import math
from typing import NamedTuple

import psutil
import torch

from opsd.distributed import World
from opsd.planning import GPU_OVERHEAD

log = logging.getLogger(__name__)

_GB = 1e9
# The part of a plan's overhead that is not the allocator's. So much may be in use on a GPU that the job has to itself.
_OUTSIDE_THE_ALLOCATOR = 0.75 * GPU_OVERHEAD


class DeviceMemory(NamedTuple):
    """Bytes of one device. A GPU's are whole GB, so that a few MB more or less change no plan."""

    capacity: float  # within the process's own limit
    available: float  # less what other processes and the caller's tensors hold


def memory_to_plan_for(world: World, earlier: tuple[float, float] | None = None) -> DeviceMemory:
    """Return the least memory that any rank has, or the `earlier` job's if these devices can still give that.

    The same memory gives the same values, so a resumed run rounds as an unbroken one does.
    """
    ranks = world.all_gather(device_memory(world))
    memory = DeviceMemory(min(rank.capacity for rank in ranks), min(rank.available for rank in ranks))
    if memory.available < memory.capacity:
        log.info(f"{(memory.capacity - memory.available) / _GB:.0f} GB of a GPU are in use already.")
    if earlier is None:
        return memory
    before = DeviceMemory(*earlier)
    if before.capacity != memory.capacity or before == memory:
        return memory
    if before.available < memory.available:
        log.info(f"The plan stays within the last job's {before.available / _GB:.0f} GB, so that it resumes exactly.")
        return before
    log.info(f"The last job had {before.available / _GB:.0f} GB. With less, results may differ by rounding.")
    return memory


def device_memory(world: World) -> DeviceMemory:
    """Return this rank's memory. CPU ranks divide their node's."""
    if world.device.type == "cuda":
        return gpu_memory(world.device)
    share = psutil.virtual_memory().total / len(world.topology.students)
    return DeviceMemory(share, share)


def gpu_memory(device: torch.device) -> DeviceMemory:
    """Return what a GPU has for this process, under any `torch.cuda.set_per_process_memory_fraction`."""
    free, total = torch.cuda.mem_get_info(device)
    tensors = torch.cuda.memory_allocated(device)
    cached = torch.cuda.memory_reserved(device) - tensors
    taken = max(0, total - free - cached - _OUTSIDE_THE_ALLOCATOR)
    # The fraction limits the allocator alone, and a plan's reserve also has what lies outside that.
    limit = torch.cuda.get_per_process_memory_fraction(device) * total + _OUTSIDE_THE_ALLOCATOR
    capacity = _whole_gb(min(total, limit))
    available = min(_whole_gb(total) - _GB * math.ceil(taken / _GB), _whole_gb(limit) - _whole_gb(tensors))
    return DeviceMemory(capacity, max(0, available))


def _whole_gb(size: float) -> float:
    return _GB * math.floor(size / _GB)
