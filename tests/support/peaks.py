"""Measures a run's peak of tensor memory, beside its plan. Each rank runs this module, or calls `record`."""

import ctypes
import gc
import json
import sys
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
        self._start, self.bytes = self._in_use(), 0

    def _in_use(self):
        info = self._read()
        return info.field_4 + info.field_7  # in blocks that are mapped alone, and in the heaps

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if not isinstance(result, torch.Tensor) or result.nbytes > 100_000:  # reading is slow
            self.bytes = max(self.bytes, self._in_use() - self._start)
        return result


def record():
    """The main rank writes peak.json into the run's folder: the plan's tensors, and the peak of all steps."""
    from opsd.planning import Cluster, Workload, estimate
    from opsd.training import components, student_dtype

    found, settle = {}, components.settled

    def planning(config, inputs, world, launcher_options):
        workload = Workload.of(inputs, config, student_dtype(config, world.device))
        plan = estimate(workload, config, Cluster(world.topology, world.size, 1e15, bool(launcher_options)))
        peak = plan.devices[world.device]
        found.update(planned=peak.total - peak.parts["reserve"], phase=peak.phase, parts=peak.parts, measured=0)
        gc.collect()
        found["meter"] = MallocPeak() if world.device.type == "cpu" else None
        return settle(config, inputs, world, launcher_options)

    def measuring(run, take, _):
        with found["meter"] or nullcontext():
            result = take()
        own = found["meter"].bytes if found["meter"] else torch.cuda.max_memory_allocated(run.world.device)
        found["measured"] = max(found["measured"], *run.world.all_gather(own))
        if run.world.is_main:
            Path(run.config.output_dir, "peak.json").write_text(json.dumps(found | {"meter": None}))
        return result

    components.settled = planning
    around_each_step(measuring)


if __name__ == "__main__":
    from opsd.cli import main

    record()
    main(["train", *sys.argv[1:]])
