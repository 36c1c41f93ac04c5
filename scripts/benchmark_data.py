"""Times the start-up of `opsd train` on ever more rows: reading and checking all of them, and then one step.

Run it from the checkout: python -m scripts.benchmark_data. The model is tiny and random, so that the data is the cost.
Each row has its own question, hint and teacher template, and one of 1,000 image files.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.support import checkpoints
from tests.support.files import write_picture

IMAGES = 1000


def write_data(path: Path, count: int) -> None:
    """In LLaVA's layout: as JSONL, or as one array if the name ends in .json."""
    as_array = path.suffix == ".json"
    with path.open("w") as file:
        file.write("[\n" * as_array)
        for number in range(count):
            turns = ("human", f"<image>\nWhat is the value of bar {number}?"), ("gpt", str(number % 97))
            row = {"id": number, "image": f"{number % IMAGES}.png", "hint": f"Bar {number} is the tallest."}
            row["conversations"] = [{"from": speaker, "value": text} for speaker, text in turns]
            file.write("," * (as_array and number > 0) + json.dumps(row) + "\n")
        file.write("]\n" * as_array)


def start_up(folder: Path, data: Path) -> tuple[float, float]:
    """Seconds, and peak GB of memory. Linux starts a child's peak at its parent's, so that is an upper bound."""
    settings = {
        "output_dir": str(folder / f"run-{data.stem}"),
        "student": {"model": str(folder / "model")},
        "teacher": {"prompt_template": "{{ hint }} {{ prompt }}"},
        "data": {"train": str(data)},
        "rollout": {"max_new_tokens": 2},
        "train": {"steps": 1, "zero_stage": 0},
        "logging": {"wandb": "disabled"},
    }
    (folder / "config.yaml").write_text(json.dumps(settings))
    start = time.perf_counter()
    job = subprocess.Popen([sys.executable, "-m", "opsd", "train", "--config", folder / "config.yaml"])
    _, status, usage = os.wait4(job.pid, 0)
    if status:
        sys.exit("Training failed.")
    return time.perf_counter() - start, usage.ru_maxrss * 1024 / 1e9


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--format", choices=("json", "jsonl"), default="json")
    arguments = parser.parse_args()
    lines = []
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        checkpoints.llava_onevision(folder / "model")
        for number in range(IMAGES):
            write_picture(folder / f"{number}.png", 40 + number % 50, 30 + number // 50, seed=number)
        for count in arguments.rows:
            write_data(data := folder / f"{count}.{arguments.format}", count)
            seconds, peak = start_up(folder, data)
            lines.append(f"{count:>10,} rows ({data.stat().st_size / 1e6:.0f} MB): {seconds:.0f} s, {peak:.2f} GB")
    print("", *lines, sep="\n")


if __name__ == "__main__":
    main()
