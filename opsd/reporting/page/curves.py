"""The layout of a page's line charts, which are drawn as SVG. matplotlib would add seconds to every run's end."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

from opsd.reporting.panels import PANEL_SECTIONS, Panel, further_panels
from opsd.reporting.run_record import RunRecord

# The size of a chart, and the edges of its plot area, in SVG coordinates.
WIDTH = 360
HEIGHT = 190
LEFT = 48
RIGHT = 350
TOP = 10
BOTTOM = 168

MAX_POINTS = 300  # a longer line is averaged down to this many
_MAX_DOTS = 20  # a line with no more points than this gets a dot at each

Point = tuple[float, float]
Tick = tuple[float, str]  # a position on an axis, and its label


@dataclass(frozen=True)
class Line:
    """One line of a chart, ready to draw."""

    label: str
    colour: int
    points: list[Point]  # in the chart's coordinates
    dots: list[tuple[float, float, str]]  # each with its caption
    last: str  # the last value, formatted for the legend


@dataclass(frozen=True)
class Chart:
    """A line chart of metrics by step, ready to draw."""

    title: str
    lines: list[Line]
    x_ticks: list[Tick]
    y_ticks: list[Tick]


class Series(NamedTuple):
    """The data of one line, before it is laid out."""

    label: str
    colour: int
    points: Sequence[Point]  # (step, value)


def charts_by_section(runs: Sequence[RunRecord], colours: Sequence[int]) -> dict[str, list[Chart]]:
    """Lay out the charts of these runs' metrics, by section title, leaving out any chart or section with no data.

    With one run, a panel's metrics share a chart. With several, each metric gets its own chart, with a line for each
    run in its entry of `colours`.
    """
    last_step = max(1, *(run.steps for run in runs))
    metric_names: set[str] = set()
    for run in runs:
        for line in run.lines:
            metric_names.update(line)
    panels_by_section = PANEL_SECTIONS | {"Further metrics": further_panels(sorted(metric_names))}

    sections = {}
    for section_title, panels in panels_by_section.items():
        charts = []
        for panel in panels:
            for title, all_series in _series_by_chart(panel, runs, colours):
                series_with_data = [series for series in all_series if series.points]
                if series_with_data:
                    charts.append(_lay_out_chart(title, series_with_data, last_step, panel.is_share))
        if charts:
            sections[section_title] = charts
    return sections


def _series_by_chart(
    panel: Panel, runs: Sequence[RunRecord], colours: Sequence[int]
) -> Iterator[tuple[str, list[Series]]]:
    """Yield the title and the series of each chart for a panel: one in all for a single run, else one per metric."""
    if len(runs) == 1:
        series = []
        for colour, (metric, label) in enumerate(panel.lines.items()):
            series.append(Series(label, colour, runs[0].series(metric)))
        yield panel.title, series
        return

    for metric, label in panel.lines.items():
        title = f"{panel.title}: {label}" if len(panel.lines) > 1 else panel.title
        series = []
        for run, colour in zip(runs, colours, strict=True):
            points = _from_fork_step(run.series(metric), run.last_shared_step(runs))
            series.append(Series(run.name, colour, points))
        yield title, series


def _from_fork_step(points: Sequence[Point], fork_step: int) -> list[Point]:
    """Start a line at its last point at or before `fork_step`, so that a fork does not paint over its parent."""
    start = max((step for step, _ in points if step <= fork_step), default=0)
    return [(step, value) for step, value in points if step >= start]


def _lay_out_chart(title: str, all_series: Sequence[Series], last_step: int, is_share: bool) -> Chart:
    """Scale series to a chart's coordinates, and choose its ticks.

    The x axis runs from step 0 to `last_step`. The y axis runs from 0% to 100% with `is_share`, and otherwise covers 0
    and all of the values.
    """
    downsampled = [_downsample(series.points) for series in all_series]
    values = [value for points in downsampled for _, value in points]
    levels = [0, 0.25, 0.5, 0.75, 1] if is_share else round_ticks(min(0, *values), max(0, *values))
    format_value: Callable[[float], str] = "{:.0%}".format if is_share else "{:.3g}".format

    def to_x(step: float) -> float:
        """Return the horizontal position of a step."""
        return round(LEFT + (RIGHT - LEFT) * step / last_step, 1)

    def to_y(value: float) -> float:
        """Return the vertical position of a value."""
        return round(BOTTOM - (BOTTOM - TOP) * (value - levels[0]) / (levels[-1] - levels[0]), 1)

    lines = []
    for series, points in zip(all_series, downsampled, strict=True):
        path = [(to_x(step), to_y(value)) for step, value in points]
        dots = []
        if len(points) <= _MAX_DOTS:
            for step, value in points:
                dots.append((to_x(step), to_y(value), f"{series.label}, step {step:g}: {format_value(value)}"))
        _, last_value = series.points[-1]
        lines.append(Line(series.label, series.colour, path, dots, format_value(last_value)))

    tick_steps = round_ticks(0, max(last_step, 4))  # a shorter range would get fractional steps
    x_ticks = [(to_x(step), f"{step:,.0f}") for step in tick_steps if step <= last_step]
    y_ticks = [(to_y(level), format_value(level)) for level in levels]
    return Chart(title, lines, x_ticks, y_ticks)


def _downsample(points: Sequence[Point]) -> list[Point]:
    """Reduce a line to at most `MAX_POINTS` points by averaging neighbours, so that a long run's page stays small."""
    bucket_size = math.ceil(len(points) / MAX_POINTS)
    means = []
    for start in range(0, len(points), bucket_size):
        bucket = points[start : start + bucket_size]
        mean_step = fmean(step for step, _ in bucket)
        mean_value = fmean(value for _, value in bucket)
        means.append((mean_step, mean_value))
    return means


def round_ticks(low: float, high: float) -> list[float]:
    """Return about five evenly spaced round values for an axis, from at most `low` to at least `high`."""
    high = high if high > low else low + 1
    # The gap is the smallest round number of which five span the range.
    power_of_ten = 10 ** math.floor(math.log10((high - low) / 5))
    gap = next(power_of_ten * factor for factor in (1, 2, 5, 10, 20) if power_of_ten * factor * 5 >= high - low)
    first_multiple = math.floor(low / gap)
    last_multiple = math.ceil(high / gap)
    return [multiple * gap for multiple in range(first_multiple, last_multiple + 1)]
