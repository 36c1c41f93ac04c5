"""Measurement of the device memory that the planner may count on."""

import logging
import math
from typing import NamedTuple

import psutil
import torch

from opsd.distributed import World
from opsd.planning import GPU_OVERHEAD

log = logging.getLogger(__name__)

_GB = 1e9
# The part of a plan's overhead that lies outside torch's allocator, such as the CUDA context. This much may be in use
# even if no other job is on the GPU.
_OUTSIDE_THE_ALLOCATOR = 0.75 * GPU_OVERHEAD


class DeviceMemory(NamedTuple):
    """One device's memory, in bytes. A GPU's figures are whole GB, so that a few MB more or less change no plan."""

    capacity: float  # within the process's own limit
    available: float  # the capacity, minus what other processes and the caller's tensors use


def memory_to_plan_for(world: World, earlier: tuple[float, float] | None = None) -> DeviceMemory:
    """Return the device memory to plan for, which is the least that any rank has. Every rank must call it.

    `earlier` is the `DeviceMemory` that the run's last job planned for. It is kept if the devices have the same
    capacity and at least as much available. The same memory gives the same plan, so a resumed run rounds as an unbroken
    one does.
    """
    ranks = world.all_gather(device_memory(world))
    memory = DeviceMemory(min(rank.capacity for rank in ranks), min(rank.available for rank in ranks))
    if memory.available < memory.capacity:
        used_gb = (memory.capacity - memory.available) / _GB
        log.info(f"{used_gb:.0f} GB of a GPU are in use already.")
    if earlier is None:
        return memory
    last_job = DeviceMemory(*earlier)
    if last_job.capacity != memory.capacity or last_job == memory:
        return memory
    if last_job.available < memory.available:
        log.info(f"The plan stays within the last job's {last_job.available / _GB:.0f} GB, so that it resumes exactly.")
        return last_job
    log.info(f"The last job had {last_job.available / _GB:.0f} GB. With less, results may differ by rounding.")
    return memory


def device_memory(world: World) -> DeviceMemory:
    """Return the memory of this rank's device. CPU ranks get equal shares of their node's memory."""
    if world.device.type == "cuda":
        return gpu_memory(world.device)
    share = psutil.virtual_memory().total / len(world.topology.students)
    return DeviceMemory(share, share)


def gpu_memory(device: torch.device) -> DeviceMemory:
    """Return a GPU's capacity and available memory, within any `torch.cuda.set_per_process_memory_fraction`."""
    free, total = torch.cuda.mem_get_info(device)
    allocated = torch.cuda.memory_allocated(device)
    cached = torch.cuda.memory_reserved(device) - allocated
    in_use = max(0, total - free - cached - _OUTSIDE_THE_ALLOCATOR)
    # The fraction limits only the allocator, while a plan's reserve also covers what lies outside it.
    limit = torch.cuda.get_per_process_memory_fraction(device) * total + _OUTSIDE_THE_ALLOCATOR
    capacity = _whole_gb(min(total, limit))

    left_on_device = _whole_gb(total) - _GB * math.ceil(in_use / _GB)
    left_under_limit = _whole_gb(limit) - _whole_gb(allocated)
    available = min(left_on_device, left_under_limit)
    return DeviceMemory(capacity, max(0, available))


def _whole_gb(size: float) -> float:
    """Round a number of bytes down to a whole GB. The result is in bytes too."""
    return _GB * math.floor(size / _GB)
