"""Times the `code` grader beside that of an earlier commit. docs/graders.md has the figures.

Run it from the checkout: python -m scripts.benchmark_grading [--baseline COMMIT] [--rounds N]

The programs only add two numbers, so nearly all the time is the grader's own. Each measurement is a new process that
makes a grader, grades one group and ends its helpers. The two versions take turns.
"""

import argparse
import gc
import json
import os
import resource
import subprocess
import sys
import time
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from opsd.config import load_config
from opsd.data import read_reply_file
from opsd.rewards import Grader
from opsd.types import Replies

CHECKOUT = Path(__file__).resolve().parents[1]
UNCONFINED = "addfc86"  # version 0.2.0
SAMPLES = 8
TESTS = 100
PROGRAMS = {"standard input": "print(sum(map(int, input().split())))", "calls": "def add(a, b): return a + b"}


def cpu_seconds() -> float:
    """Return the CPU time of this process and of its descendants that have ended."""
    usages = [resource.getrusage(who) for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)]
    return sum(usage.ru_utime + usage.ru_stime for usage in usages)


def measure(rows: str) -> dict[str, float]:
    """Grade with the opsd that this process has imported, and return the seconds that it took."""
    config = load_config(None, ["--data.answer_match", "code"], needs_run=False)
    ((example, line),) = read_reply_file(rows, config)
    texts = [f"```python\n{line.texts[0]}  # {sample}\n```" for sample in range(SAMPLES)]
    replies = Replies(texts, [()] * SAMPLES)

    cpu_at_start = cpu_seconds()
    start = time.perf_counter()
    grader = Grader(config, needs_images=False)
    if not all(grader.grade(example, replies, 0, check=True, rewards=False).correct):
        sys.exit("error: A right program was graded as wrong.")
    del grader  # its supervisors count only once they have ended
    gc.collect()
    return {"wall": time.perf_counter() - start, "CPU": cpu_seconds() - cpu_at_start}


def write_row(path: Path, kind: str) -> None:
    tests = {
        "inputs": [f"{number}\n1" if kind == "calls" else f"{number} 1" for number in range(TESTS)],
        "outputs": [str(number + 1) for number in range(TESTS)],
        "fn_name": "add" if kind == "calls" else None,
    }
    path.write_text(json.dumps({"text": PROGRAMS[kind], "tests": tests}))


def compare(baseline: str, rounds: int, folder: Path, kind: str) -> None:
    """Time both versions on one kind of test. `folder` holds the baseline's package."""
    rows = folder / "rows.jsonl"
    write_row(rows, kind)

    trees = {baseline: folder, "this checkout": CHECKOUT}
    times: dict[str, list[dict[str, float]]] = {name: [] for name in trees}
    for _ in range(rounds):
        for name, tree in trees.items():
            command = [sys.executable, "-P", __file__, "--measure", str(rows)]
            output = subprocess.check_output(command, env=os.environ | {"PYTHONPATH": str(tree)})
            times[name].append(json.loads(output))

    print(f"{SAMPLES} programs with {TESTS} tests each, by {kind}. Median and range of {rounds} rounds:")
    for clock in ("CPU", "wall"):
        medians = []
        for name in trees:
            seconds = [measured[clock] for measured in times[name]]
            medians.append(median(seconds))
            print(f"{clock} time of {name}: {median(seconds):.2f} s ({min(seconds):.2f} to {max(seconds):.2f})")
        print(f"{clock} time's ratio: {medians[1] / medians[0]:.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--baseline", default=UNCONFINED, help="the commit to compare with")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--measure", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        print(json.dumps(measure(options.measure)))
        return
    with TemporaryDirectory() as folder:
        archive = subprocess.check_output(["git", "archive", options.baseline, "opsd"], cwd=CHECKOUT)
        subprocess.run(["tar", "--extract", "--directory", folder], input=archive, check=True)
        for kind in PROGRAMS:
            compare(options.baseline, options.rounds, Path(folder), kind)


if __name__ == "__main__":
    main()
