"""Measures a run's peak of tensor memory, beside its plan. Each rank runs this module, or calls `record`."""

import argparse
import ctypes
import gc
import json
from contextlib import nullcontext
from pathlib import Path

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support.steps import around_each_step


class _Mallinfo(ctypes.Structure):
    _fields_ = [(f"field_{number}", ctypes.c_size_t) for number in range(10)]


class MallocPeak(TorchDispatchMode):
    """What the C allocator has handed out since this was made, read after every operation."""

    def __init__(self):
        super().__init__()
        self._read = ctypes.CDLL(None).mallinfo2
        self._read.restype = _Mallinfo
        self._start, self.bytes = self._handed_out(), 0

    def _handed_out(self):
        info = self._read()
        return info.field_4 + info.field_7  # in blocks that are mapped alone, and in the heaps

    def in_use(self):
        """The bytes at this moment, where `bytes` is their peak."""
        return self._handed_out() - self._start

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if not isinstance(result, torch.Tensor) or result.nbytes > 100_000:  # reading is slow
            self.bytes = max(self.bytes, self.in_use())
        return result


def record(room=None, limit=None):
    """The main rank writes peak.json into the run's folder: the plan's tensors, and the peak of all steps.

    `planned_with_gaps` and `reserved` are the same two with the allocator's gaps, which a CPU does not show.
    With `room`, a GPU's allocator may reserve only so many times the plan, as if the GPU were that small.
    With `limit`, it may reserve so many bytes, from before the job plans. A CPU only plans for that many.
    """
    from opsd.planning import GPU_OVERHEAD, Cluster, Workload, estimate
    from opsd.setup import device_memory, student_dtype
    from opsd.setup import run as run_setup

    found = {}
    measure_memory = device_memory.device_memory
    settle = run_setup.resolve_auto_settings

    def limited_memory(world):
        if world.device.type == "cpu":
            return device_memory.DeviceMemory(limit, limit)
        _limit_allocator(world.device, limit)
        return measure_memory(world)

    def planning(config, inputs, world, launcher_options, memory):
        config = settle(config, inputs, world, launcher_options, memory)
        workload = Workload.of(inputs, config, student_dtype(config, world.device))
        plan = estimate(workload, config, Cluster(world.topology, world.size, 1e15, bool(launcher_options)))
        peak = plan.devices[world.device]
        is_gpu = world.device.type == "cuda"
        found.update(planned=peak.total - peak.parts["reserve"], phase=peak.phase, parts=peak.parts, measured=0)
        found.update(planned_with_gaps=peak.total - GPU_OVERHEAD * is_gpu, reserved=[])
        if room and is_gpu:
            _limit_allocator(world.device, room * found["planned_with_gaps"])
        gc.collect()
        found["meter"] = None if is_gpu else MallocPeak()
        return config

    def measuring(run, take, _):
        with found["meter"] or nullcontext():
            result = take()
        own = found["meter"].bytes if found["meter"] else torch.cuda.max_memory_allocated(run.world.device)
        found["measured"] = max(found["measured"], *run.world.all_gather(own))
        found["reserved"].append(own if found["meter"] else torch.cuda.max_memory_reserved(run.world.device))
        if run.world.is_main:
            Path(run.config.output_dir, "peak.json").write_text(json.dumps(found | {"meter": None}))
        return result

    if limit:
        device_memory.device_memory = limited_memory
    run_setup.resolve_auto_settings = planning
    around_each_step(measuring)


def _limit_allocator(device, size):
    torch.cuda.set_per_process_memory_fraction(size / torch.cuda.get_device_properties(device).total_memory, device)


if __name__ == "__main__":
    from opsd.cli import main

    parser = argparse.ArgumentParser()
    parser.add_argument("--room", type=float)
    parser.add_argument("--limit", type=float)
    options, arguments = parser.parse_known_args()
    record(options.room, options.limit)
    main(["train", *arguments])
