"""A step of opsd beside one of TRL's DistillationTrainer."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, median
from typing import Any

import torch

from scripts.benchmarks.measuring import DEVICE, FlopCount, apart, matmul_rate, peak_gb
from scripts.benchmarks.workloads import USERS_JSD, Workload
from tests.support.files import read_rows
from tests.support.steps import around_each_step

WARM_UP_STEPS = 1


@dataclass(frozen=True)
class Timing:
    steps: list[dict[str, float]]  # after the warm-up
    peak_gb: float
    flops: float = 0.0  # of a step

    def median(self, phase: str = "step") -> float:
        return median(step[f"time/{phase}"] for step in self.steps)

    def mean(self, metric: str) -> float:
        return fmean(step[metric] for step in self.steps)

    def __str__(self) -> str:
        seconds = [step["time/step"] for step in self.steps]
        phases = [name.removeprefix("time/") for name in self.steps[0] if name.startswith("time/")]
        parts = ", ".join(f"{phase} {self.median(phase):.2f}" for phase in phases if phase != "step")
        return f"{self.median():.2f} s ({min(seconds):.2f} to {max(seconds):.2f}), peak {self.peak_gb:.2f} GB; {parts}"


def run_opsd(settings: dict[str, Any]) -> list[dict[str, float]]:
    from opsd.commands.train import train
    from opsd.config.loading import build_config

    train(build_config({}, settings))
    return read_rows(Path(settings["output_dir"], "metrics.jsonl"))


def time_opsd(settings: dict[str, Any]) -> Timing:
    flops = FlopCount()

    def counting_the_first(_: Any, take: Callable[[], Any], step: int) -> Any:
        if step > 1 or DEVICE.type == "cuda":  # it would miss what is compiled or replayed
            return take()
        with flops:
            return take()

    around_each_step(counting_the_first)
    steps = run_opsd(settings)
    return Timing(steps[WARM_UP_STEPS:], max(peak_gb(), *(step["memory/peak_gb"] for step in steps)), flops.total)


def time_trl(workload: Workload, folder: Path, rows: str) -> Timing:
    from tests.support.trl_baseline import train_with_trl

    steps = train_with_trl(
        folder,
        workload.student,
        workload.teacher,
        rows,
        prompts_per_step=workload.prompts // workload.trl_steps,
        micro_batches=workload.trl_micro_batches,
        samples=workload.samples,
        generation={"min_new_tokens": workload.least_tokens},
        dtype=getattr(torch, workload.dtype),
        processor_settings=workload.processor,
        max_completion_length=workload.new_tokens,
        beta=0.5,
        use_cpu=DEVICE.type == "cpu",
    )
    parts = [steps[start : start + workload.trl_steps] for start in range(0, len(steps), workload.trl_steps)]
    names = [name for name in steps[0] if name.startswith(("time/", "completions/mean"))]
    whole = [
        {name: (sum if name.startswith("time/") else fmean)([step[name] for step in part]) for name in names}
        for part in parts
    ]
    return Timing(whole[WARM_UP_STEPS:], peak_gb())


def compare(workload: Workload, folder: Path, steps: int) -> Iterator[str]:
    rows = workload.write_rows(folder, WARM_UP_STEPS + steps)
    ours = apart(time_opsd, workload.settings(folder / "opsd", rows))
    yield f"opsd: {ours}"
    if ours.flops:
        rate, best = ours.flops / ours.median(), apart(matmul_rate, getattr(torch, workload.dtype))
        yield f"      {rate / 1e9:,.0f} GFLOPS, which is {rate / best:.0%} of the matmul rate of {best / 1e9:,.0f}"
    theirs = apart(time_trl, workload, folder / "trl", rows)
    yield f"TRL:  {theirs}"
    if workload.stops_early:
        lengths = ours.mean("completion/mean_length"), theirs.mean("completions/mean_length")
        yield "The mean lengths are {:.0f} and {:.0f}.".format(*lengths)
    speed, memory = theirs.median() / ours.median(), ours.peak_gb / theirs.peak_gb
    yield f"opsd is {speed:.2f} times as fast, in {memory:.0%} of the memory."


def compare_with_plugin(workload: Workload, folder: Path, steps: int) -> Iterator[str]:
    """The two take turns, twice, since the machine's speed drifts."""
    rows, seconds = workload.write_rows(folder, WARM_UP_STEPS + steps), {"distil": 0.0, USERS_JSD: 0.0}
    for turn, routing in enumerate([*seconds] * 2):
        timing = apart(time_opsd, workload.settings(folder / str(turn), rows) | {"loss.routing": routing})
        seconds[routing] += timing.median()
        yield f"{routing}: {timing}; last loss {timing.steps[-1]['loss']:.6f}"
    yield f"The plug-in's step takes {seconds[USERS_JSD] / seconds['distil']:.2f} times as long."
