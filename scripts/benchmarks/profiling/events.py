"""Reads torch's profiler: which kernels ran in each phase, and for how long. A CPU's operations stand for kernels."""

import math
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch.autograd import DeviceType, profiler

from scripts.benchmarks.measuring import DEVICE

_PHASE_PREFIX = "phase: "
_OPERATION_PREFIXES = ("aten::", "mkldnn::")


class Event(NamedTuple):
    name: str
    start: int  # in nanoseconds
    end: int


@dataclass(frozen=True)
class Activity:
    """What the device did in one phase."""

    counts: Counter[str]  # by kernel
    nanoseconds: Counter[str]  # by kernel
    busy_seconds: float
    traced_seconds: float  # the phase's length, with the profiler's overhead

    @property
    def launches(self) -> int:
        return self.counts.total()


def mark(phase: str) -> profiler.record_function:
    """Return a context that names a phase in the trace. The device must be idle at both of its ends."""
    return profiler.record_function(_PHASE_PREFIX + phase)


def trace(work: Callable[[], object]) -> dict[str, Activity]:
    """Do the work under the profiler, and return the activity of each phase that it marks."""
    on_gpu = DEVICE.type == "cuda"
    if on_gpu:
        os.environ["TEARDOWN_CUPTI"] = "0"  # CUPTI can crash when it starts again in a process that has CUDA graphs
    with profiler.profile(use_device="cuda" if on_gpu else None, use_kineto=True) as session:
        work()
    # These are the raw records. Building `function_events` from them takes many times as long as the work.
    return activity_by_phase(*read_records(session.kineto_results.events(), on_gpu))


def read_records(records: Iterable[Any], on_gpu: bool) -> tuple[list[Event], list[Event]]:
    """Return the marked phases and the kernels. On a GPU, copies and fills of memory count as kernels."""
    phases = []
    kernels = []
    for record in records:
        name = record.name()
        on_device = record.device_type() == DeviceType.CUDA
        if record.is_user_annotation():
            # A GPU's timeline repeats each annotation, from its first kernel to its last.
            if name.startswith(_PHASE_PREFIX) and not on_device:
                phases.append(Event(name.removeprefix(_PHASE_PREFIX), record.start_ns(), record.end_ns()))
        elif on_device or (not on_gpu and name.startswith(_OPERATION_PREFIXES)):
            kernels.append(Event(name, record.start_ns(), record.end_ns()))
    return phases, kernels if on_gpu else outermost(kernels)


def outermost(events: Iterable[Event]) -> list[Event]:
    """Leave out each event that lies inside another, as the operations do that another one calls."""
    kept: list[Event] = []
    for event in sorted(events, key=lambda event: (event.start, -event.end)):
        if not kept or event.end > kept[-1].end:
            kept.append(event)
    return kept


def covered_seconds(events: Iterable[Event]) -> float:
    """Return the length of the union of the events' intervals. Kernels on different streams can overlap."""
    total = 0
    reached = -math.inf
    for event in sorted(events, key=lambda event: event.start):
        if event.end > reached:
            total += event.end - int(max(event.start, reached))
            reached = event.end
    return total / 1e9


def activity_by_phase(phases: Sequence[Event], kernels: Iterable[Event]) -> dict[str, Activity]:
    """Give each kernel to the innermost phase in which it starts. Those outside every phase are left out."""
    shortest_first = sorted(phases, key=lambda phase: phase.end - phase.start)
    by_phase = defaultdict(list)
    for kernel in kernels:
        for phase in shortest_first:
            if phase.start <= kernel.start < phase.end:
                by_phase[phase.name].append(kernel)
                break
    activities = {}
    for name in dict.fromkeys(phase.name for phase in phases):
        nanoseconds: Counter[str] = Counter()
        for kernel in by_phase[name]:
            nanoseconds[kernel.name] += kernel.end - kernel.start
        activities[name] = Activity(
            counts=Counter(kernel.name for kernel in by_phase[name]),
            nanoseconds=nanoseconds,
            busy_seconds=covered_seconds(by_phase[name]),
            traced_seconds=covered_seconds(phase for phase in phases if phase.name == name),
        )
    return activities
