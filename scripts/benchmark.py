"""Times a step of opsd and of TRL's DistillationTrainer, on the same models and images.

Run it from the checkout: python -m scripts.benchmark. It uses a GPU if there is one.

The models are narrow and random, with LLaVA-OneVision's real tiling. Each step has one new 800x557 image, so no cache
across steps can help. Both trainers use float32, a frozen tower and no activation checkpointing.
"""

import argparse
import multiprocessing
import resource
import statistics
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from tests.support import checkpoints
from tests.support.files import read_rows, write_picture, write_rows

HEAD_WIDTH = 32000
WARM_UP_STEPS = 1

Timings = list[dict[str, float]]  # seconds by phase, for each step


@dataclass(frozen=True)
class Workload:
    folder: Path
    student: str
    teacher: str
    rows: str
    samples: int
    new_tokens: int


def build_workload(folder: Path, steps: int, samples: int, new_tokens: int) -> Workload:
    tokenizer = checkpoints.byte_tokenizer(words=HEAD_WIDTH - 256 - len(checkpoints.SPECIAL_TOKENS))
    shared: dict[str, Any] = {
        "head": HEAD_WIDTH,
        "layers": 4,
        "mlp": 5,
        "tower_hidden": 128,
        "tower_layers": 4,
        "tile": 384,
    }
    shared |= {"patch": 14, "spread": 0.02, "context": 32768, "tokenizer": tokenizer}
    student = checkpoints.llava_onevision(folder / "student", seed=0, hidden=128, **shared)
    teacher = checkpoints.llava_onevision(folder / "teacher", seed=1, hidden=256, **shared)
    images = [write_picture(folder / f"{step}.png", 800, 557, seed=step) for step in range(WARM_UP_STEPS + steps)]
    rows = write_rows(folder / "rows.jsonl", [{"prompt": "Which is tallest?", "images": [name]} for name in images])
    return Workload(folder, student, teacher, rows, samples, new_tokens)


def time_opsd(workload: Workload) -> Timings:
    from opsd.config.loading import build_config
    from opsd.trainer import train

    settings = {
        "output_dir": str(workload.folder / "opsd"),
        "student.model": workload.student,
        "student.dtype": "float32",
        "teacher.model": workload.teacher,
        "data.train": workload.rows,
        "rollout.samples_per_prompt": workload.samples,
        "rollout.min_new_tokens": workload.new_tokens,
        "rollout.max_new_tokens": workload.new_tokens,
        "train.prompts_per_step": 1,
        "train.epochs": 1,
        "train.save_every": 0,
        "logging.wandb": "disabled",
    }
    train(build_config({}, settings))
    steps = read_rows(workload.folder / "opsd/metrics.jsonl")
    return [{name: value for name, value in step.items() if name.startswith("time/")} for step in steps]


def time_trl(workload: Workload) -> Timings:
    from tests.support.trl_baseline import train_with_trl

    steps = train_with_trl(
        workload.folder / "trl",
        workload.student,
        workload.teacher,
        workload.rows,
        prompts_per_step=1,
        samples=workload.samples,
        generation={"min_new_tokens": workload.new_tokens},
        max_completion_length=workload.new_tokens,
        beta=0.5,
        use_cpu=not torch.cuda.is_available(),
    )
    return [{"time/step": step["seconds"]} for step in steps]


def _with_peak_memory(trainer: Callable[[Workload], Timings], workload: Workload) -> tuple[Timings, float]:
    return trainer(workload), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=5, help="timed steps, after one to warm up")
    parser.add_argument("--samples", type=int, default=8, help="completions for each prompt")
    parser.add_argument("--new-tokens", type=int, default=32, help="tokens in each completion")
    arguments = parser.parse_args()

    medians, lines = {}, []
    with tempfile.TemporaryDirectory() as folder:
        workload = build_workload(Path(folder), arguments.steps, arguments.samples, arguments.new_tokens)
        for name, trainer in (("opsd", time_opsd), ("TRL", time_trl)):
            # A process each, so that neither inherits the other's memory.
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                timings, peak = pool.submit(_with_peak_memory, trainer, workload).result()
            seconds = {phase: [step[phase] for step in timings[WARM_UP_STEPS:]] for phase in timings[0]}
            steps = seconds.pop("time/step")
            medians[name] = statistics.median(steps)
            lines.append(
                f"{name}: median step {medians[name]:.2f} s ({min(steps):.2f} to {max(steps):.2f}), "
                f"peak host memory {peak:.1f} GB"
            )
            lines += [f"  {phase}: {statistics.median(values):.2f} s" for phase, values in seconds.items()]
    print("", *lines, f"TRL's step takes {medians['TRL'] / medians['opsd']:.1f} times as long.", sep="\n")


if __name__ == "__main__":
    main()
