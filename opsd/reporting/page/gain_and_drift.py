"""The layout of the charts that set what each run gained on its task against how far it drifted elsewhere."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from opsd.reporting.comparison.pools import Pool
from opsd.reporting.comparison.results import ACCURACY, DIVERGENCE, DRIFT, EvaluationResult
from opsd.reporting.page.curves import Tick, round_ticks

# The size of a chart, and the edges of its plot area, in SVG coordinates.
WIDTH = 560
HEIGHT = 320
LEFT = 72
RIGHT = 536
TOP = 14
BOTTOM = 276


@dataclass(frozen=True)
class GainPoint:
    """A run's drift from the initial student at one step, and its gain over step 0."""

    step: int
    drift: float
    gain: float


@dataclass(frozen=True)
class Dot:
    """One evaluation, placed in a chart's coordinates."""

    x: float
    y: float
    caption: str
    is_compared: bool  # whether it is the evaluation in the table


@dataclass(frozen=True)
class GainPath:
    """One run's path over its evaluations."""

    label: str
    colour: int
    dots: list[Dot]


@dataclass(frozen=True)
class GainChart:
    """A chart of gain against drift with a path for each run, ready to draw."""

    title: str
    gain_title: str
    traces: list[GainPath]
    x_ticks: list[Tick]
    y_ticks: list[Tick]
    zero: float  # the y coordinate of a gain of 0
    without_start: list[str]  # the runs that cannot be drawn because step 0 lacks the figure


def gain_charts(pools: Sequence[Pool]) -> list[GainChart]:
    """Lay out the charts of the gain in accuracy and of the fall in divergence, each against drift.

    A chart is left out if no run has measured both its figure and the drift.
    """
    charts = [
        _lay_out_chart(pools, ACCURACY, "Accuracy gained, against drift", "Points above step 0"),
        _lay_out_chart(pools, DIVERGENCE, "Fall in divergence, against drift", "Divergence below step 0"),
    ]
    return [chart for chart in charts if chart]


def gains_of(result: EvaluationResult, figure: str) -> list[GainPoint]:
    """Return a run's gain over step 0 in a figure, and its drift, at each evaluation that measured both.

    The gain is in percentage points for accuracy, and is the fall for a divergence. Values that are not finite are left
    out, and the list is empty if step 0 lacks the figure.
    """
    if figure not in result.before:
        return []
    factor = 100 if figure == ACCURACY else -1
    evaluations = []
    for step, figures in result.evaluations.items():
        if figure not in figures or DRIFT not in figures:
            continue
        gain = factor * (figures[figure] - result.before[figure])
        if math.isfinite(gain + figures[DRIFT]):
            evaluations.append(GainPoint(step, figures[DRIFT], gain))
    return evaluations


def _lay_out_chart(pools: Sequence[Pool], figure: str, title: str, gain_title: str) -> GainChart | None:
    """Lay out the chart of the gain in one figure against drift, or return None if no run has both."""
    paths = []
    without_start = []
    for colour, pool in enumerate(pools):
        for result in pool.results:
            gains = gains_of(result, figure)
            if gains:
                paths.append((colour, result, gains))
            if {figure, DRIFT} <= result.figures.keys() and figure not in result.before:
                without_start.append(result.name)
    if not paths:
        return None

    evaluations = [evaluation for _, _, gains in paths for evaluation in gains]
    x_ticks, to_x = _axis((evaluation.drift for evaluation in evaluations), LEFT, RIGHT)
    y_ticks, to_y = _axis((evaluation.gain for evaluation in evaluations), BOTTOM, TOP)

    drawn_results = [result for _, result, _ in paths]
    traces = []
    for colour, result, gains in paths:
        label = result.name
        dots = []
        for evaluation in _after_the_fork(result, gains, drawn_results):
            values = f"step {evaluation.step}: gain {evaluation.gain:+z.3g}, drift {evaluation.drift:.3g}"
            caption = f"{result.name}, {values}"
            is_compared = evaluation.step == result.step
            dots.append(Dot(to_x(evaluation.drift), to_y(evaluation.gain), caption, is_compared))
            if is_compared:  # the legend gives the values that the table compares
                label = caption
        traces.append(GainPath(label, colour, dots))
    return GainChart(title, gain_title, traces, x_ticks, y_ticks, to_y(0), without_start)


def _after_the_fork(
    result: EvaluationResult, gains: list[GainPoint], drawn_results: Sequence[EvaluationResult]
) -> list[GainPoint]:
    """Drop the evaluations that a fork shares with a parent in `drawn_results`, except the one where it branches off.

    That keeps its path from painting over the parent's. A run with no such parent keeps all of them.
    """
    assert result.run
    fork_step = result.run.last_shared_step(drawn_result.run for drawn_result in drawn_results if drawn_result.run)
    if result.step is not None:
        fork_step = min(fork_step, result.step)  # the compared step must stay on the path
    start = max((evaluation.step for evaluation in gains if evaluation.step <= fork_step), default=0)
    return [evaluation for evaluation in gains if evaluation.step >= start]


def _axis(values: Iterable[float], start: float, end: float) -> tuple[list[Tick], Callable[[float], float]]:
    """Return the ticks of an axis that covers 0 and all values, and a function from a value to its coordinate.

    `start` and `end` are the coordinates of the axis's lowest and highest tick.
    """
    covered_values = [0, *values]
    levels = round_ticks(min(covered_values), max(covered_values))

    def to_coordinate(value: float) -> float:
        """Return the position of a value along the axis."""
        return round(start + (end - start) * (value - levels[0]) / (levels[-1] - levels[0]), 1)

    return [(to_coordinate(level), f"{level:.3g}") for level in levels], to_coordinate
