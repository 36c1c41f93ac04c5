"""How opsd's costs grow: with a step's prompts, samples and lengths, with a run's steps, and with a divided row."""

import json
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

from opsd.commands.train import train
from opsd.config import build_config
from scripts.benchmarks.measuring import DEVICE, added_memory, resident_gb
from scripts.benchmarks.rows import write_charts
from scripts.benchmarks.trainers import time_opsd
from scripts.benchmarks.workloads import Job
from tests.support.files import read_rows
from tests.support.steps import around_each_step

LONG_RUN = 500
LONG_ROW_IMAGES = 32


def more_prompts(job: Job) -> Iterator[str]:
    timings = []
    for count in (job.workload.prompts, 10 * job.workload.prompts):
        workload = replace(job.workload, prompts=count)
        settings = workload.settings(job.folder / str(count), workload.write_rows(job.folder))
        timings.append(job.apart(time_opsd, settings, workload.steps))
        yield f"{count} prompt(s) a step: {timings[-1]}"
    few, many = timings
    yield f"Time grows {many.median() / few.median():.2f} times, peak memory {many.peak_gb / few.peak_gb:.2f} times."


def larger_group(job: Job) -> Iterator[str]:
    """The two take turns, twice, since the machine's speed drifts."""
    seconds = {1: 0.0, 8: 0.0}
    for turn, prompts in enumerate([*seconds] * 2):
        workload = replace(job.workload, prompts=prompts, samples=64 // prompts)
        settings = workload.settings(job.folder / str(turn), workload.write_rows(job.folder))
        timing = job.apart(time_opsd, settings, workload.steps)
        seconds[prompts] += timing.median("sample")
        yield f"{prompts} prompt(s) with {workload.samples} samples each: {timing}"
    yield f"Sampling for one prompt takes {seconds[1] / seconds[8]:.2f} times as long."


def longer_completions(job: Job) -> Iterator[str]:
    """One step in one micro-batch."""
    added = []
    for length in (1024, 10240):
        workload = replace(job.workload, new_tokens=length)
        settings = workload.settings(job.folder / str(length), workload.rows(job.folder, workload.prompts))
        added.append(job.apart(_memory_of_a_step, settings | {"train.max_tokens_per_micro_batch": 1 << 20}))
        yield f"{workload.samples} completions of {length:,} tokens add {added[-1]:.3f} GB to the loaded models."
    yield f"Memory grows {added[1] / added[0]:.1f} times."


def _memory_of_a_step(settings: dict[str, Any]) -> float:
    memory = []

    def reading_memory(_: Any, take: Callable[[], Any], __: int) -> Any:
        with added_memory() as added:
            outcome = take()
            memory.append(added())
        return outcome

    around_each_step(reading_memory)
    train(build_config({}, settings))
    return memory[0]


def long_run(job: Job) -> Iterator[str]:
    """Small images and completions of any length. The tower's cache is kept small, so that it is soon full."""
    settings = job.workload.settings(job.folder / "run", write_charts(job.folder, LONG_RUN, size=(200, 60)))
    settings |= {"rollout.min_new_tokens": 0, "train.vision_cache_mb": 16, "logging.wandb": "offline"}
    memory = job.apart(_memory_after_each_step, settings)
    for start in range(0, LONG_RUN, 100):
        hundred = memory[start : start + 100]
        yield f"Steps {start + 1} to {start + 100}: median {median(hundred):.3f} GB, at most {max(hundred):.3f} GB"


def _memory_after_each_step(settings: dict[str, Any]) -> list[float]:
    memory = []

    def reading_memory(pipeline: Any, take: Callable[[], Any], _: int) -> Any:
        outcome = take()
        memory.append(outcome.metrics["memory/peak_gb"] if DEVICE.type == "cuda" else resident_gb())
        return outcome

    around_each_step(reading_memory)
    train(build_config({}, settings))
    return memory


def divided_row(job: Job) -> Iterator[str]:
    """One step of one prompt, on one CPU rank and then divided between two. Each rank has one thread."""
    from tests.support import ranks

    settings = job.workload.settings(job.folder, write_charts(job.folder, 1, LONG_ROW_IMAGES))
    most = {}
    for size in (1, 2):
        folder = job.folder / str(size)
        layout = {"output_dir": str(folder / "run"), "train.sequence_parallel_size": size}
        layout["train.max_tokens_per_micro_batch"] = 32768  # the whole group
        ranks.train(folder, settings | layout, ranks=size, prepare=partial(_record_memory, folder)).succeeded()
        (step,) = read_rows(folder / "run/metrics.jsonl")
        most[size] = max(json.loads(path.read_text()) for path in folder.glob("memory-*.json"))
        yield f"Size {size}: {step['prompt/mean_length']:.0f} ids, {step['time/step']:.1f} s, loss {step['loss']:.6f}"
        yield "  the busiest rank keeps {:.2f} GB of activations, and its process grows {:.2f} GB".format(*most[size])
    saved = (1 - divided / whole for divided, whole in zip(most[2], most[1], strict=True))
    yield "Activations fall by {:.0%}, and the process's growth by {:.0%}.".format(*saved)


def _record_memory(folder: Path) -> None:
    from tests.support.activations import kept_activations

    def recording(pipeline: Any, take: Callable[[], Any], _: int) -> Any:
        with added_memory() as added, kept_activations(pipeline.engine.weights.values()) as kept:
            outcome = take()
            (folder / f"memory-{pipeline.world.rank}.json").write_text(json.dumps([kept() / 1e9, added()]))
        return outcome

    around_each_step(recording)
