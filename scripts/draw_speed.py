"""Draws docs/speed.svg from the first table of docs/performance.md: python -m scripts.draw_speed"""

import re
from dataclasses import dataclass
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

PAGE = Path(__file__).parents[1] / "docs/performance.md"
PICTURE = PAGE.with_name("speed.svg")

# The workloads that the picture shows, from top to bottom.
LABELS = {
    "text": "Real SmolLM2 135M from 360M\n32 questions, 1 sample each",
    "one-tile": "Real SmolVLM-256M\n1 image tile, 4 samples",
    "long": "Narrow random Qwen3\n8 samples of up to 1,024 tokens",
    "episodes": "Narrow random Qwen3\n8 episodes of 4 turns, with a tool",
    "llava-g1": "Narrow random LLaVA-OneVision\n5,000-token chart, 1 sample",
    "llava-g8": "Narrow random LLaVA-OneVision\n5,000-token chart, 8 samples",
}
_ROW = re.compile(r"^\| `([\w-]+)` \| ([\d.]+) s \| ([\d.]+) s \| \*\*([\d.]+)×\*\*", re.MULTILINE)  # noqa: RUF001


@dataclass(frozen=True)
class Timing:
    """A workload's row of the table, with the figures as they are written there."""

    opsd_seconds: str
    trl_seconds: str
    speedup: str

    @property
    def caption(self) -> str:
        """The text beside the workload's bar."""
        return f"{self.speedup}\N{MULTIPLICATION SIGN} ({self.opsd_seconds} s against {self.trl_seconds} s)"


def read_timings() -> list[Timing]:
    """Read the timing of each workload in `LABELS`, in that order."""
    timings = {workload: Timing(*figures) for workload, *figures in _ROW.findall(PAGE.read_text(encoding="utf-8"))}
    return [timings[workload] for workload in LABELS]


def draw(timings: list[Timing]) -> Figure:
    """Draw a bar for each workload's speed-up, and a line at TRL's speed."""
    figure = Figure(figsize=(8.4, 3.3), layout="constrained")
    axes = figure.subplots()
    speedups = [float(timing.speedup) for timing in timings]
    bars = axes.barh(list(LABELS.values()), speedups, height=0.62, color="#2f6fde")
    axes.bar_label(bars, [timing.caption for timing in timings], padding=6)
    axes.axvline(1, color="#f0a030", linewidth=1.6)

    figure.suptitle("How many times as fast as TRL a training step is, on 2 CPU cores", fontweight="bold")
    axes.set_xticks([1], ["TRL"])
    axes.set_xlim(0, 1.45 * max(speedups))  # The longest bar needs room for its caption.
    axes.invert_yaxis()
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
    return figure


def main() -> None:
    """Write the picture. Its text stays text, and the same table gives the same bytes."""
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "opsd", "font.size": 9}):
        draw(read_timings()).savefig(PICTURE, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
