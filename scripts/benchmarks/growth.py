"""How opsd's costs grow: with the prompts of a step, with the steps of a run, and with a row divided among ranks."""

import json
import os
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

from scripts.benchmarks.measuring import DEVICE, added_memory, apart, resident_gb
from scripts.benchmarks.trainers import WARM_UP_STEPS, around_each_step, run_opsd, time_opsd
from scripts.benchmarks.workloads import Workload, write_charts
from tests.support.files import read_rows

LONG_RUN = 500
LONG_ROW_IMAGES = 16


def more_prompts(workload: Workload, folder: Path, steps: int, prompts: int) -> Iterator[str]:
    timings = []
    for count in (prompts, 10 * prompts):
        settings = workload.settings(folder / str(count), write_charts(folder, count * (WARM_UP_STEPS + steps)))
        timings.append(apart(time_opsd, settings | {"train.prompts_per_step": count}))
        yield f"{count} prompt(s) a step: {timings[-1]}"
    few, many = timings
    yield f"Time grows {many.median() / few.median():.2f} times, and peak memory {many.peak_gb / few.peak_gb:.2f} times."


def long_run(workload: Workload, folder: Path) -> Iterator[str]:
    """Small images and completions of any length. The tower's cache is kept small, so that it is soon full."""
    settings = workload.settings(folder / "run", write_charts(folder, LONG_RUN, size=(200, 60)))
    settings |= {"rollout.min_new_tokens": 0, "train.vision_cache_mb": 16, "logging.wandb": "offline"}
    memory = apart(_memory_after_each_step, settings)
    for start in range(0, LONG_RUN, 100):
        own = memory[start : start + 100]
        yield f"Steps {start + 1} to {start + 100}: median {median(own):.3f} GB, at most {max(own):.3f} GB"


def _memory_after_each_step(settings: dict[str, Any]) -> list[float]:
    memory = []

    def reading_memory(step: int, take: Callable[[], Any]) -> Any:
        outcome = take()
        memory.append(outcome.metrics["memory/peak_gb"] if DEVICE.type == "cuda" else resident_gb())
        return outcome

    around_each_step(reading_memory)
    run_opsd(settings)
    return memory


def divided_row(workload: Workload, folder: Path) -> Iterator[str]:
    """On two CPU ranks, one prompt a step. Undivided, one rank has it and the other runs filler."""
    from tests.support.ranks import train

    settings, most = workload.settings(folder, write_charts(folder, 1, LONG_ROW_IMAGES)), {}
    for size in (1, 2):
        own = folder / str(size)
        layout = {"output_dir": str(own / "run"), "train.sequence_parallel_size": size}
        train(own, settings | layout, ranks=2, prepare=partial(_record_added_memory, own)).succeeded()
        (step,) = read_rows(own / "run/metrics.jsonl")
        added = [json.loads(path.read_text()) for path in sorted(own.glob("memory-*.json"))]
        most[size] = max(added)
        yield (
            f"Size {size}, {step['prompt/mean_length']:.0f} tokens: the step adds {added[0]:.2f} and {added[1]:.2f} GB, "
            f"in {step['time/step']:.1f} s; loss {step['loss']:.6f}"
        )
    yield f"The busiest rank needs {1 - most[2] / most[1]:.0%} less."


def _record_added_memory(folder: Path) -> None:
    def recording(step: int, take: Callable[[], Any]) -> Any:
        with added_memory() as added:
            outcome = take()
            (folder / f"memory-{os.environ['RANK']}.json").write_text(json.dumps(added()))
        return outcome

    around_each_step(recording)
