"""Times and traces one part of a step, as opsd does it and with each gain switched off."""

import gc
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial

import torch

from opsd.errors import UserError, is_out_of_memory
from opsd.step import Pipeline
from scripts.benchmarks.measuring import DEVICE
from scripts.benchmarks.profiling.events import Activity, trace
from scripts.benchmarks.profiling.replays import DECODING, DECODING_STEPS, Recording, Repeat, Seconds, with_settings
from scripts.benchmarks.profiling.switches import Patch, Switch

_TIMED_RUNS = 2  # the faster counts, so the first also warms up
_COSTLIEST = 5
_NAME_WIDTH = 90
_UNIT = "kernels" if DEVICE.type == "cuda" else "operations"


@dataclass(eq=False)
class Variant:
    """One form of opsd, and what has been measured of it."""

    pipeline: Pipeline
    patch: Patch = nullcontext
    seconds: Seconds = field(default_factory=dict)
    activities: Mapping[str, Activity] = field(default_factory=dict)
    fits: bool = True  # in memory


class Study:
    """Call `measure_times`, and then `lines`, which traces."""

    def __init__(self, pipeline: Pipeline, recording: Recording, repeat: Repeat, switches: Sequence[Switch]) -> None:
        self._recording = recording
        self._repeat = repeat
        self._usual = Variant(pipeline)
        self._obstacles = {switch: switch.obstacle(pipeline, recording) for switch in switches}
        self._sides = {switch: self._sides_of(switch) for switch in switches if not self._obstacles[switch]}

    def measure_times(self) -> None:
        self._if_it_fits(self._usual, self._time)
        for baseline, without in self._sides.values():
            if baseline is not self._usual:
                self._if_it_fits(baseline, self._time)
            self._if_it_fits(without, self._time)

    def lines(self) -> Iterator[str]:
        self._if_it_fits(self._usual, self._trace)
        yield from _describe(self._usual)
        for switch, obstacle in self._obstacles.items():
            if obstacle:
                yield f"  Without {switch.name}: does not apply, since {obstacle}."
                continue
            baseline, without = self._sides[switch]
            where = ""
            if baseline is not self._usual:
                where = ", at half the token budget"
                self._if_it_fits(baseline, self._trace)
            self._if_it_fits(without, self._trace)
            yield f"  Without {switch.name}{where}: {comparison(baseline, without)}"

    def _sides_of(self, switch: Switch) -> tuple[Variant, Variant]:
        """Return opsd with the gain and without. Where the latter would not fit a full GPU, both get more room."""
        baseline = self._usual
        if switch.takes_memory and DEVICE.type == "cuda":
            budget = baseline.pipeline.config.train.token_budget // 2
            baseline = Variant(with_settings(baseline.pipeline, {"train.max_tokens_per_micro_batch": budget}))
        return baseline, Variant(switch.change(baseline.pipeline), switch.patch)

    def _time(self, variant: Variant) -> None:
        runs = [self._repeat(variant.pipeline, self._recording) for _ in range(_TIMED_RUNS)]
        variant.seconds = {phase: min(run[phase] for run in runs) for phase in runs[0]}

    def _trace(self, variant: Variant) -> None:
        variant.activities = trace(partial(self._repeat, variant.pipeline, self._recording))

    def _if_it_fits(self, variant: Variant, measure: Callable[[Variant], None]) -> None:
        """Take a measurement. The plan fills a GPU for opsd as it is, so another form may well run out of memory."""
        if not variant.fits:
            return
        try:
            with variant.patch(variant.pipeline):
                measure(variant)
            return
        except (UserError, RuntimeError) as error:
            if not is_out_of_memory(error):
                raise
        variant.fits = False
        variant.pipeline.models.student.zero_grad()
        free_memory()


def free_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def comparison(baseline: Variant, without: Variant) -> str:
    """Say what a switch changed. A phase whose kernels stayed the same gets no ratio, which would only be noise."""
    if not (baseline.fits and without.fits):
        return "ran out of memory."
    was_traced = any(activity.launches for activity in baseline.activities.values())
    parts = []
    for phase, seconds in without.seconds.items():
        usual = baseline.activities[phase]
        switched = without.activities[phase]
        if was_traced and switched.counts == usual.counts:
            continue
        ratio = seconds / baseline.seconds[phase]
        launches = f"{switched.launches:,} {_UNIT} in place of {usual.launches:,}" if was_traced else "not traced"
        parts.append(f"{phase} takes {ratio:.2f} times as long ({launches})")
    if not parts:
        return f"had no effect on {' or '.join(without.seconds)}: the same {_UNIT} ran."
    return "; ".join(parts) + "."


def _describe(variant: Variant) -> Iterator[str]:
    """Yield each phase's time, busy share and costliest kernels."""
    if not variant.fits:
        yield "  It ran out of memory."
        return
    for phase, seconds in variant.seconds.items():
        activity = variant.activities[phase]
        if not activity.launches:
            yield f"  {phase}: {seconds * 1e3:,.1f} ms. The profiler saw no {_UNIT}. KINETO_LOG_LEVEL=2 may say why."
            continue
        # Tracing slows the host. That leaves a GPU's kernels as they are, but a CPU's operations run on the host.
        span = seconds if DEVICE.type == "cuda" else activity.traced_seconds
        launches = f"{activity.launches:,} {_UNIT}"
        if phase == DECODING:
            launches += f", or {activity.launches / DECODING_STEPS:,.0f} a step"
        yield f"  {phase}: {seconds * 1e3:,.1f} ms, busy for {activity.busy_seconds / span:.0%} of it, {launches}"
        for name, nanoseconds in activity.nanoseconds.most_common(_COSTLIEST):
            share = nanoseconds / activity.nanoseconds.total()
            yield f"    {share:4.0%} {activity.counts[name]:>7,} x {_short_name(name)}"


def _short_name(kernel: str) -> str:
    """Cut a kernel's C++ signature down to a line, without the namespaces that nearly all have."""
    return re.sub(r"void |at::native::|\(anonymous namespace\)::", "", kernel)[:_NAME_WIDTH]
