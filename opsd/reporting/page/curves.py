"""Lays out line charts for the page's SVG. matplotlib would add seconds to the end of every run."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean

from opsd.reporting.panels import SECTIONS, Panel, further_panels
from opsd.reporting.run_record import RunRecord

WIDTH, HEIGHT = 360, 190
LEFT, RIGHT, TOP, BOTTOM = 48, 350, 10, 168
MOST_POINTS = 300
_FEW_POINTS = 20  # each gets a dot

Point = tuple[float, float]
Tick = tuple[float, str]


@dataclass(frozen=True)
class Line:
    label: str
    colour: int
    points: list[Point]  # in the chart's coordinates
    dots: list[tuple[float, float, str]]  # each with its caption
    last: str


@dataclass(frozen=True)
class Chart:
    title: str
    lines: list[Line]
    x_ticks: list[Tick]
    y_ticks: list[Tick]


Series = tuple[str, int, Sequence[Point]]  # label, colour, values by step


def charts_by_section(runs: Sequence[RunRecord], colours: Sequence[int]) -> dict[str, list[Chart]]:
    """Leaves out metrics that no run has. With several runs, each metric gets a chart and each run its colour."""
    steps = max(1, *(run.steps for run in runs))
    further = further_panels(sorted({name for run in runs for line in run.lines for name in line}))
    sections = {
        name: [
            _chart(title, drawn, steps, panel.is_share)
            for panel in panels
            for title, series in _series_of(panel, runs, colours)
            if (drawn := [each for each in series if each[2]])
        ]
        for name, panels in (SECTIONS | {"Further metrics": further}).items()
    }
    return {name: charts for name, charts in sections.items() if charts}


def _series_of(panel: Panel, runs: Sequence[RunRecord], colours: Sequence[int]) -> Iterator[tuple[str, list[Series]]]:
    if len(runs) == 1:
        yield panel.title, [(label, n, runs[0].series(metric)) for n, (metric, label) in enumerate(panel.lines.items())]
        return
    for metric, label in panel.lines.items():
        title = f"{panel.title}: {label}" if len(panel.lines) > 1 else panel.title
        series: list[Series] = []
        for run, colour in zip(runs, colours, strict=True):
            series.append((run.name, colour, from_step(run.series(metric), run.last_shared_step(runs))))
        yield title, series


def from_step(points: Sequence[Point], step: int) -> list[Point]:
    """Start a fork's line at its last point up to `step`, so that it does not paint over its parent's."""
    start = max((at for at, _ in points if at <= step), default=0)
    return [(at, value) for at, value in points if at >= start]


def _chart(title: str, series: Sequence[Series], steps: int, is_share: bool) -> Chart:
    thinned = [averaged(points) for _, _, points in series]
    values = [value for points in thinned for _, value in points]
    levels = [0, 0.25, 0.5, 0.75, 1] if is_share else round_ticks(min(0, *values), max(0, *values))
    write: Callable[[float], str] = "{:.0%}".format if is_share else "{:.3g}".format

    def x(step: float) -> float:
        return round(LEFT + (RIGHT - LEFT) * step / steps, 1)

    def y(value: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * (value - levels[0]) / (levels[-1] - levels[0]), 1)

    lines = []
    for (label, colour, whole), points in zip(series, thinned, strict=True):
        dots = [(x(step), y(value), f"{label}, step {step:g}: {write(value)}") for step, value in points]
        path = [dot[:2] for dot in dots]
        lines.append(Line(label, colour, path, dots if len(dots) <= _FEW_POINTS else [], write(whole[-1][1])))
    x_ticks = [(x(step), f"{step:,.0f}") for step in round_ticks(0, max(steps, 4)) if step <= steps]
    return Chart(title, lines, x_ticks, [(y(level), write(level)) for level in levels])


def averaged(points: Sequence[Point]) -> list[Point]:
    """Means of runs of neighbours, so that a long run's page stays small."""
    size = math.ceil(len(points) / MOST_POINTS)
    runs = (points[start : start + size] for start in range(0, len(points), size))
    return [(fmean(step for step, _ in run), fmean(value for _, value in run)) for run in runs]


def round_ticks(low: float, high: float) -> list[float]:
    """About five round values, from at most `low` to at least `high`."""
    high = high if high > low else low + 1
    power = 10 ** math.floor(math.log10((high - low) / 5))
    gap = next(power * factor for factor in (1, 2, 5, 10, 20) if power * factor * 5 >= high - low)
    return [number * gap for number in range(math.floor(low / gap), math.ceil(high / gap) + 1)]
