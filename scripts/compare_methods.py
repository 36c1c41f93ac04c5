"""Trains the built-in chart task with each method, on the same prompts, and prints a Markdown table.

Run it from the checkout: python -m scripts.compare_methods. Other arguments go to every run, as in --train.steps 30.
It can be stopped and run again: finished runs are kept, and the rest resume.
"""

import argparse
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean, median

from opsd.reporting.intervals import describe_accuracy
from opsd.reporting.records import read_metrics
from opsd.scores import HeldOutScores

METHODS = {
    "frozen": ("OPSD, frozen teacher", []),
    "ema": ("OPSD, EMA teacher", ["--teacher.model=ema", "--teacher.ema_rate=0.05", "--teacher.prefix_cache_mb=0"]),
    "shuffled": ("Shuffled control", ["--teacher.shuffle_privilege=true"]),
    "grpo": ("GRPO, 8 samples", ["--loss.routing=grpo", "--rollout.samples_per_prompt=8"]),
    "sft": ("SFT", ["--loss.routing=sft"]),
}


def table_row(title: str, folders: Sequence[Path], questions: int) -> str:
    """The interval is over all seeds' held-out questions, so it leaves out the variation between seeds."""
    histories = [read_metrics(folder) for folder in folders]
    accuracies = [list(HeldOutScores.of(history).by_step.values()) for history in histories]
    right = sum(round(each[-1] * questions) for each in accuracies)
    pooled = describe_accuracy([question < right for question in range(questions * len(folders))])
    times = ([line["time/step"] for line in history if "time/step" in line] for history in histories)
    # The last third, since a seed's first run fills the tower's cache for the others.
    seconds = fmean(median(each[len(each) * 2 // 3 :]) for each in times)
    by_seed = ", ".join(f"{each[-1]:.1%}" for each in accuracies)
    return f"| {title} | {fmean(each[0] for each in accuracies):.1%} | {pooled} | {by_seed} | {seconds:.1f} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--folder", type=Path, default=Path("runs/comparison"))
    arguments, overrides = parser.parse_known_args()
    for seed in arguments.seeds:
        for method in arguments.methods:
            command = [sys.executable, "-m", "opsd", "train", "--config=opsd.yaml", "--train.eval_every=0"]
            command += [f"--seed={seed}", f"--output_dir={arguments.folder / f'{method}-{seed}'}"]
            command += [f"--train.vision_cache_dir={arguments.folder / 'tower'}", "--train.save_every=0"]
            subprocess.run([*command, "--logging.wandb=disabled", *METHODS[method][1], *overrides], check=True)
    print("\n| Method | Before | After (95% interval) | After, by seed | Seconds a step |\n|---|---|---|---|---|")
    for method in arguments.methods:
        folders = [arguments.folder / f"{method}-{seed}" for seed in arguments.seeds]
        questions = len((folders[0] / "charts/eval.jsonl").read_text().splitlines())
        print(table_row(METHODS[method][0], folders, questions))


if __name__ == "__main__":
    main()
