"""The built-in task: read a bar's value from its place in a chart. The teacher is also told the bar's label."""

import json
import random
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

BUILTIN_CHARTS = "builtin:charts"
SplitName = Literal["train", "eval"]

CHARTS: dict[SplitName, int] = {"train": 48, "eval": 24}
LABELS = ("Cat", "Dog", "Fox", "Pig", "Cow", "Bee", "Owl", "Ant")
COLOURS = ("tab:blue", "tab:orange", "tab:green", "tab:red")
ORDINALS = ("first", "second", "third", "fourth")

Bars = tuple[tuple[str, int], ...]  # label and value, from the left


def write_chart_task(path: Path, split: SplitName, seed: int) -> None:
    """Writes a split's rows to `path`, and its charts beside it."""
    (path.parent / "images").mkdir(parents=True, exist_ok=True)
    rows = []
    for number, bars in enumerate(choose_charts(seed)[split]):
        image = f"images/{split}-{number}.png"
        _draw(bars, path.parent / image)
        for ordinal, (label, value) in zip(ORDINALS, reversed(bars), strict=True):
            rows.append(
                {
                    "id": f"{split}-{number}-{ordinal}",
                    "prompt": f"What is the value of the {ordinal} bar from the right? Answer with a number.",
                    "teacher_prompt": f"The {ordinal} bar from the right is {label}. "
                    f"What is the value of {label}? Answer with a number.",
                    "images": [image],
                    "answer": str(value),
                }
            )
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def choose_charts(seed: int) -> dict[SplitName, list[Bars]]:
    """No two charts have the same values, so that none is held out and trained on."""
    rng = random.Random(seed)
    charts: dict[tuple[int, ...], Bars] = {}
    while len(charts) < sum(CHARTS.values()):
        values = tuple(rng.sample(range(1, 10), len(ORDINALS)))
        charts[values] = tuple(zip(rng.sample(LABELS, len(ORDINALS)), values, strict=True))
    chosen = list(charts.values())
    return {"train": chosen[: CHARTS["train"]], "eval": chosen[CHARTS["train"] :]}


def _draw(bars: Sequence[tuple[str, int]], path: Path) -> None:
    from matplotlib.figure import Figure  # slow to import, and only this task needs it

    # 512 pixels square with large labels: SmolVLM cannot read a smaller chart.
    figure = Figure(figsize=(3.2, 3.2), dpi=160)
    axes = figure.add_axes((0.14, 0.12, 0.84, 0.84))
    axes.bar([label for label, _ in bars], [value for _, value in bars], color=COLOURS)
    axes.set_ylim(0, 10)
    axes.set_yticks(range(0, 11, 2))
    axes.tick_params(labelsize=15)
    figure.savefig(path)
