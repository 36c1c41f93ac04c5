"""Lays out the charts of what each run gained on its task against how far it drifted elsewhere."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from opsd.reporting.comparison.pools import Pool
from opsd.reporting.comparison.results import ACCURACY, DIVERGENCE, DRIFT, Result
from opsd.reporting.page.curves import Tick, round_ticks

WIDTH = 560
HEIGHT = 320
LEFT = 72
RIGHT = 536
TOP = 14
BOTTOM = 276


@dataclass(frozen=True)
class Evaluation:
    step: int
    drift: float
    gain: float


@dataclass(frozen=True)
class Dot:
    x: float
    y: float
    caption: str
    is_compared: bool  # whether it is the evaluation in the table


@dataclass(frozen=True)
class Trace:
    """One run's path over its evaluations."""

    label: str
    colour: int
    dots: list[Dot]


@dataclass(frozen=True)
class GainChart:
    title: str
    gain_title: str
    traces: list[Trace]
    x_ticks: list[Tick]
    y_ticks: list[Tick]
    zero: float  # the height of no gain
    without_start: list[str]  # the runs that have both figures, but no gain, since step 0 has none


def gain_charts(pools: Sequence[Pool]) -> list[GainChart]:
    """Return a chart for the gain in accuracy and one for the fall in divergence, where any run has it and a drift."""
    charts = [
        _chart(pools, ACCURACY, "Accuracy gained, against drift", "Points above step 0"),
        _chart(pools, DIVERGENCE, "Fall in divergence, against drift", "Divergence below step 0"),
    ]
    return [chart for chart in charts if chart]


def gains_of(result: Result, figure: str) -> list[Evaluation]:
    """Return each evaluation that has both the figure and a drift. There is no gain without step 0's figure."""
    if figure not in result.before:
        return []
    factor = 100 if figure == ACCURACY else -1
    gains = [
        Evaluation(step, figures[DRIFT], factor * (figures[figure] - result.before[figure]))
        for step, figures in result.evaluations.items()
        if figure in figures and DRIFT in figures
    ]
    return [evaluation for evaluation in gains if math.isfinite(evaluation.gain + evaluation.drift)]


def _chart(pools: Sequence[Pool], figure: str, title: str, gain_title: str) -> GainChart | None:
    coloured = [(colour, result) for colour, pool in enumerate(pools) for result in pool.results]
    paths = [(colour, result, gains) for colour, result in coloured if (gains := gains_of(result, figure))]
    if not paths:
        return None
    evaluations = [evaluation for _, _, gains in paths for evaluation in gains]
    x_ticks, x = _axis((evaluation.drift for evaluation in evaluations), LEFT, RIGHT)
    y_ticks, y = _axis((evaluation.gain for evaluation in evaluations), BOTTOM, TOP)

    drawn = [result for _, result, _ in paths]
    traces = []
    for colour, result, gains in paths:
        label = result.name
        dots = []
        for evaluation in _after_the_fork(result, gains, drawn):
            figures = f"step {evaluation.step}: gain {evaluation.gain:+z.3g}, drift {evaluation.drift:.3g}"
            caption = f"{result.name}, {figures}"
            is_compared = evaluation.step == result.step
            dots.append(Dot(x(evaluation.drift), y(evaluation.gain), caption, is_compared))
            if is_compared:
                label = caption
        traces.append(Trace(label, colour, dots))
    measured = [result for _, result in coloured if {figure, DRIFT} <= result.figures.keys()]
    without_start = [result.name for result in measured if figure not in result.before]
    return GainChart(title, gain_title, traces, x_ticks, y_ticks, y(0), without_start)


def _after_the_fork(result: Result, gains: list[Evaluation], drawn: Sequence[Result]) -> list[Evaluation]:
    """Start a fork's path where it leaves its parent's, so that it does not paint over that one."""
    assert result.run
    last_shared = result.run.last_shared_step(other.run for other in drawn if other.run)
    if result.step is not None:
        last_shared = min(last_shared, result.step)  # the compared step must stay on the path
    start = max((evaluation.step for evaluation in gains if evaluation.step <= last_shared), default=0)
    return [evaluation for evaluation in gains if evaluation.step >= start]


def _axis(values: Iterable[float], start: float, end: float) -> tuple[list[Tick], Callable[[float], float]]:
    """Return the ticks of an axis that holds 0 and all values, and the function that places a value on it."""
    held = [0, *values]
    levels = round_ticks(min(held), max(held))

    def place(value: float) -> float:
        return round(start + (end - start) * (value - levels[0]) / (levels[-1] - levels[0]), 1)

    return [(place(level), f"{level:.3g}") for level in levels], place
