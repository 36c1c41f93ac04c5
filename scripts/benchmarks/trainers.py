"""A step of opsd beside one of TRL's DistillationTrainer."""

import os
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from pkgutil import resolve_name
from statistics import fmean, median
from typing import TYPE_CHECKING, Any

import torch

from scripts.benchmarks.measuring import DEVICE, FlopCount, matmul_rate, peak_gb
from scripts.benchmarks.processes import MeasurementFailed
from scripts.benchmarks.workloads import USERS_JSD, WARM_UP_STEPS, Job, Profiling, Workload, aim
from tests.support.forced_turns import Played, forcing_opsd

if TYPE_CHECKING:  # opsd's modules would count towards the memory of TRL's process
    from opsd.distributed import World
    from opsd.step import Pipeline, StepOutput

OPSD_MODULES = (__name__, "opsd.setup", "scripts.benchmarks.profiling.report")
TRL_MODULES = (__name__, "tests.support.trl_baseline")


@dataclass(frozen=True)
class Timing:
    steps: list[dict[str, float]]  # after the warm-up
    peak_gb: float
    flops: float = 0.0  # of a step, where they were counted
    episodes: Sequence[Sequence[Played]] = ()  # of each step, where they were forced

    def median(self, phase: str = "step") -> float:
        return median(step[f"time/{phase}"] for step in self.steps)

    def mean(self, metric: str) -> float:
        return fmean(step[metric] for step in self.steps)

    def __str__(self) -> str:
        seconds = [step["time/step"] for step in self.steps]
        phases = [name.removeprefix("time/") for name in self.steps[0] if name.startswith("time/")]
        parts = ", ".join(f"{phase} {self.median(phase):.2f}" for phase in phases if phase != "step")
        return f"{self.median():.2f} s ({min(seconds):.2f} to {max(seconds):.2f}), peak {self.peak_gb:.2f} GB; {parts}"


def compare(job: Job) -> Iterator[str]:
    """Time both trainers. If opsd's process fails, TRL is still timed, and the failure is raised afterwards."""
    workload = job.workload
    rows = workload.write_rows(job.folder)
    opsd = None
    failure = None
    try:
        worker = job.workers.take(OPSD_MODULES)
        for result in worker.results(measure_opsd, workload, job.folder / "opsd", rows, job.profiling):
            if isinstance(result, Timing):
                opsd = result
                yield f"opsd: {opsd}"
            else:
                yield f"      {result}"
    except MeasurementFailed as error:
        failure = MeasurementFailed(f"opsd: {error}")
    if job.with_trl:
        yield from _beside_trl(job, rows, opsd)
    if failure:
        raise failure


def compare_with_plugin(job: Job) -> Iterator[str]:
    """Time the built-in loss and the plug-in. They take turns, twice, since the machine's speed drifts."""
    workload = job.workload
    rows = workload.write_rows(job.folder)
    seconds = {"distil": 0.0, USERS_JSD: 0.0}
    for turn, routing in enumerate([*seconds] * 2):
        settings = workload.settings(job.folder / str(turn), rows) | {"loss.routing": routing}
        timing = job.apart(time_opsd, settings, workload.steps)
        seconds[routing] += timing.median()
        yield f"{routing}: {timing}; last loss {timing.steps[-1]['loss']:.6f}"
    yield f"The plug-in's step takes {seconds[USERS_JSD] / seconds['distil']:.2f} times as long."


def time_opsd(settings: dict[str, Any], steps: int) -> Timing:
    return take_steps(open_pipeline(settings), steps)[0]


def measure_steps(workload: Workload, folder: Path, rows: str) -> Timing:
    return take_forced_steps(open_pipeline(workload.settings(folder, rows)), workload)[0]


def open_pipeline(settings: dict[str, Any], world: "World | None" = None) -> "Pipeline":
    """Set a run up as `opsd train` does. Its loop is left out, since that ends by writing the whole model."""
    from opsd.config import build_config
    from opsd.distributed import join_world
    from opsd.resuming import find_resume_point
    from opsd.setup import build_run

    config = build_config({}, settings)
    world = world or join_world()
    Path(config.output_dir).mkdir(parents=True)
    return build_run(config, world, {}, find_resume_point(config, world)).pipeline


def take_steps(pipeline: "Pipeline", steps: int, warm_up_tokens: int | None = None) -> tuple[Timing, "StepOutput"]:
    """Warm up and time so many steps. The last one's output comes with the timing."""
    from opsd.step import train_step
    from scripts.benchmarks.profiling.replays import with_settings

    flops = FlopCount()
    if warm_up_tokens:
        train_step(with_settings(pipeline, {"rollout.max_new_tokens": warm_up_tokens}), 1)
    elif DEVICE.type == "cuda" or pipeline.config.train.compile is True:
        train_step(pipeline, 1)  # a count would miss what is compiled or replayed
    else:
        with flops:
            train_step(pipeline, 1)
    metrics = []
    for step in range(WARM_UP_STEPS + 1, WARM_UP_STEPS + steps + 1):
        output = train_step(pipeline, step)
        metrics.append(output.metrics)
    peak = max(peak_gb(), *(step["memory/peak_gb"] for step in metrics))
    return Timing(metrics, peak, flops.total), output


def take_forced_steps(pipeline: "Pipeline", workload: Workload) -> tuple[Timing, "StepOutput"]:
    """Take a workload's steps, in which the student says the turns of its script, if it has one."""
    with forcing_opsd(workload.script) if workload.script else nullcontext([]) as episodes:
        timing, output = take_steps(pipeline, workload.steps, workload.warm_up_tokens)
    return replace(timing, episodes=episodes[WARM_UP_STEPS:]), output


def require_same_episodes(first: Timing, second: Timing) -> str:
    """Fail unless two runs played the same ids and masks in the steps that both took. Describe those episodes."""
    steps = min(len(first.episodes), len(second.episodes))
    if not steps or first.episodes[:steps] != second.episodes[:steps]:
        raise MeasurementFailed("the two runs played different episodes, so their times cannot be compared")
    episodes = [episode for step in first.episodes[:steps] for episode in step]
    prompt = fmean(len(episode.prompt_ids) for episode in episodes)
    sampled = fmean(episode.loss_mask.count(True) for episode in episodes)
    observed = fmean(episode.loss_mask.count(False) for episode in episodes)
    return (
        f"Both played the same {len(episodes)} episodes, with a mean of {prompt:,.0f} tokens of prompt, "
        f"{sampled:,.0f} sampled and {observed:,.0f} observed."
    )


def time_trl(workload: Workload, folder: Path, rows: str) -> Timing:
    from tests.support.trl_baseline import train_with_trl

    if DEVICE.type == "cuda":
        _tune_gpu_for_trl()
    setup = workload.trl
    steps = train_with_trl(
        folder,
        workload.student,
        workload.teacher,
        rows,
        prompts_per_step=workload.prompts // setup.parts,
        micro_batches=setup.micro_batches,
        samples=workload.samples,
        generation={"min_new_tokens": workload.least_tokens},
        first_step_tokens=workload.warm_up_tokens,
        dtype=getattr(torch, workload.dtype),
        processor_settings=dict(workload.processor),
        tools=[resolve_name(workload.tool)] if workload.tool else None,
        script=workload.script,
        max_completion_length=workload.new_tokens,
        max_steps=WARM_UP_STEPS + min(workload.steps, setup.most_steps or workload.steps),
        beta=0.5,
        use_cpu=DEVICE.type == "cpu",
    )
    whole_steps = []
    for step in steps[WARM_UP_STEPS:]:
        times = {name: value * setup.parts for name, value in step.items() if name.startswith("time/")}
        whole_steps.append(step | times)
    episodes = [step["episodes"] for step in whole_steps] if workload.script else []
    return Timing(whole_steps, peak_gb(), episodes=episodes)


def _tune_gpu_for_trl() -> None:
    """Spare TRL two costs of lengths that change with every token, as opsd spares itself."""
    # Its growing cache would fragment fixed blocks.
    if not (os.environ.get("PYTORCH_ALLOC_CONF") or os.environ.get("PYTORCH_CUDA_ALLOC_CONF")):
        torch._C._accelerator_setAllocatorSettings("expandable_segments:True")
    # cuDNN's attention builds a plan for each length that it has not seen.
    torch.backends.cuda.enable_cudnn_sdp(False)


def measure_opsd(workload: Workload, folder: Path, rows: str, profiling: Profiling) -> Iterator[Timing | str]:
    from scripts.benchmarks.profiling.report import profile

    pipeline = open_pipeline(workload.settings(folder, rows))
    timing, output = take_forced_steps(pipeline, workload)
    yield timing
    if timing.flops:
        rate = timing.flops / timing.median()
        best = matmul_rate(getattr(torch, workload.dtype))
        yield f"{rate / 1e9:,.0f} GFLOPS, which is {rate / best:.0%} of the matmul rate of {best / 1e9:,.0f}"
    if profiling is not Profiling.NONE:
        last_step = WARM_UP_STEPS + workload.steps
        yield from profile(pipeline, last_step, output, workload.targets, with_switches=profiling is Profiling.WHOLE)


def _beside_trl(job: Job, rows: str, opsd: Timing | None) -> Iterator[str]:
    workload = job.workload
    try:
        trl = job.workers.take(TRL_MODULES).result(time_trl, workload, job.folder / "trl", rows)
    except MeasurementFailed as error:
        raise MeasurementFailed(f"TRL: {error}") from None
    yield f"TRL:  {trl}"
    parts = workload.trl.parts
    if parts > 1:
        yield f"      That is {parts} times a step of {workload.prompts // parts} prompt(s), which is what was timed."
    if opsd is None:
        return
    if workload.script:
        yield require_same_episodes(opsd, trl)
    elif workload.stops_early:
        opsd_length = opsd.mean("completion/mean_length")
        trl_length = trl.mean("completions/mean_length")
        yield f"The mean lengths are {opsd_length:.0f} and {trl_length:.0f}."
    speedup = trl.median() / opsd.median()
    memory = opsd.peak_gb / trl.peak_gb
    target = aim(workload.targets.speedup, "{:g} times")
    yield f"opsd is {speedup:.2f} times as fast, in {memory:.0%} of the memory.{target}"
