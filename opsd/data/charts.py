"""The built-in task, `builtin:charts`: give the value of the bar at some position in a chart.

The teacher's privileged context is that bar's label.
"""

import json
import random
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

BUILTIN_CHARTS = "builtin:charts"
SplitName = Literal["train", "eval"]

CHARTS: dict[SplitName, int] = {"train": 48, "eval": 24}  # the number of charts in each split
LABELS = ("Cat", "Dog", "Fox", "Pig", "Cow", "Bee", "Owl", "Ant")
COLOURS = ("tab:blue", "tab:orange", "tab:green", "tab:red")
ORDINALS = ("first", "second", "third", "fourth")

Bars = tuple[tuple[str, int], ...]  # one chart: each bar's label and value, from the left


def write_chart_task(path: Path, split: SplitName, seed: int) -> None:
    """Write one split of the built-in task to `path` as JSONL, with a row for each bar of each chart.

    The charts are drawn into an `images` folder beside it.
    """
    (path.parent / "images").mkdir(parents=True, exist_ok=True)
    rows = []
    for number, bars in enumerate(choose_charts(seed)[split]):
        image = f"images/{split}-{number}.png"
        _draw_chart(bars, path.parent / image)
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
    """Draw random labels and values for the charts of each split.

    No two charts have the same sequence of values, so that no held-out chart is also trained on.
    """
    rng = random.Random(seed)
    charts_by_values: dict[tuple[int, ...], Bars] = {}
    while len(charts_by_values) < sum(CHARTS.values()):
        values = tuple(rng.sample(range(1, 10), len(ORDINALS)))
        labels = rng.sample(LABELS, len(ORDINALS))
        charts_by_values[values] = tuple(zip(labels, values, strict=True))
    charts = list(charts_by_values.values())
    return {"train": charts[: CHARTS["train"]], "eval": charts[CHARTS["train"] :]}


def _draw_chart(bars: Sequence[tuple[str, int]], path: Path) -> None:
    """Save a bar chart of these labels and values as an image at `path`."""
    from matplotlib.figure import Figure  # slow to import, and only this task needs it

    labels = [label for label, _ in bars]
    values = [value for _, value in bars]
    # 512 pixels square with large labels: SmolVLM cannot read a smaller chart.
    figure = Figure(figsize=(3.2, 3.2), dpi=160)
    axes = figure.add_axes((0.14, 0.12, 0.84, 0.84))
    axes.bar(labels, values, color=COLOURS)
    axes.set_ylim(0, 10)
    axes.set_yticks(range(0, 11, 2))
    axes.tick_params(labelsize=15)
    figure.savefig(path)
