"""The comparison as cells and notes, which the terminal and the page both show."""

import json
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from statistics import fmean
from typing import Any

from opsd import scores
from opsd.errors import as_plain_text
from opsd.reporting.comparison.notes import notes_on, origins_of
from opsd.reporting.comparison.pools import Pool
from opsd.reporting.comparison.results import ACCURACY, DIVERGENCE, DRIFT, Result
from opsd.reporting.comparison.settings import differences

_LONGEST_VALUE = 40  # characters. A longer one is given below the table.


@dataclass(frozen=True)
class Row:
    pool: int  # its number
    is_pooled: bool
    cells: list[str]


@dataclass(frozen=True)
class Table:
    header: list[str]
    rows: list[Row]
    origins: list[str]  # of the forks
    notes: list[str]
    legend: str

    def as_markdown(self) -> str:
        lines = [self.header, *(row.cells for row in self.rows)]
        lines = [[as_plain_text(cell).replace("|", "\\|").replace("\n", "\\n") for cell in line] for line in lines]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        lines.insert(1, ["-" * width for width in widths])
        table = "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)
        bullets = "\n".join(f"- {as_plain_text(sentence)}" for sentence in self.origins + self.notes)
        return f"{table}\n\n{bullets}" if bullets else table


def table_of(pools: Sequence[Pool], with_settings: bool = True) -> Table:
    """A row for each run, and one more for each pool of several."""
    results = [result for pool in pools for result in pool.results]
    figures = _figures_shown(results)
    differing = differences([result.run for result in results if result.run]) if with_settings else {}
    long_values: dict[str, str] = {}
    columns = [iter([_shown(value, long_values) for value in values]) for values in differing.values()]
    rows = []
    for number, pool in enumerate(pools):
        first = pools[0] if number else None
        for result in pool.results:
            settings = [next(column) if result.run else "" for column in columns]
            measured = _measured(Pool([result]), first, figures)
            rows.append(Row(number, False, [result.name, *settings, *measured.values()]))
        if len(pool.results) > 1:
            settings = ["" if key == "seed" else cell for key, cell in zip(differing, settings, strict=True)]
            name = f"{len(pool.evaluated or pool.results)} seeds pooled"
            rows.append(Row(number, True, [name, *settings, *_measured(pool, first, figures).values()]))
    return Table(
        header=["Run", *differing, *measured],
        rows=rows,
        origins=list(origins_of(results)),
        notes=[*(f"{mark} is {value}" for value, mark in long_values.items()), *notes_on(pools)],
        legend=_legend(pools[0], figures),
    )


def _figures_shown(results: Sequence[Result]) -> list[str]:
    """Return the figures that any result has, in the order of their columns."""
    found = dict.fromkeys(figure for result in results for figure in result.figures | result.before)
    sampled = [figure for figure in found if figure.startswith("mean@")]
    return [figure for figure in (ACCURACY, *sampled, DIVERGENCE, DRIFT) if figure in found] or [ACCURACY]


def _legend(first: Pool, figures: Sequence[str]) -> str:
    sentences = [f"A difference is from {first.name}, on the same questions."]
    if ACCURACY in figures:
        sentences.append("That of accuracy is in points.")
    if DIVERGENCE in figures:
        sentences.append("A lower divergence is closer to the teacher.")
    sentences.append("A 95% interval that holds 0 does not tell the runs apart.")
    if DRIFT in figures:
        sentences.append("Drift is the KL from the initial student on eval.retain.")
    sentences.append("Tokens are those sampled in training, and time is that of its steps.")
    return " ".join(sentences)


def _shown(value: Any, long_values: dict[str, str]) -> str:
    text = value if isinstance(value, str) and value.isprintable() else json.dumps(value, ensure_ascii=False)
    return text if len(text) <= _LONGEST_VALUE else long_values.setdefault(text, f"[{len(long_values) + 1}]")


def _measured(pool: Pool, first: Pool | None, figures: Sequence[str]) -> dict[str, str]:
    """Return a row's cells by their columns' titles. A pool's drift, tokens and time are those of its mean run."""
    results = pool.evaluated or pool.results
    steps = sorted({result.step for result in results if result.step is not None})
    cells = {"Step": " to ".join(map(str, dict.fromkeys(steps[:1] + steps[-1:]))), "Questions": _questions(pool)}
    for figure in figures:
        before = _mean(result.before.get(figure) for result in results)
        if figure == ACCURACY:
            cells["Before"] = _number(before, ".1%")
            cells["Accuracy (95% interval)"] = pool.describe(figure)
            cells["Paired difference"] = _difference_in_points(pool, first, figure)
        elif figure == DIVERGENCE:
            cells["Divergence before"] = _number(before, ".4g")
            cells["Divergence"] = _number(pool.divergence, ".4g")
            cells["Paired difference in divergence"] = _difference_in_divergence(pool, first)
        elif figure == DRIFT:
            cells["Drift"] = _number(_mean(result.figures.get(figure) for result in results), ".4g")
        else:
            cells[f"{figure} (95% interval)"] = pool.describe(figure)
            cells[f"Paired difference in {figure}"] = _difference_in_points(pool, first, figure)
    cells["Tokens"] = _number(_mean(result.total("completion/tokens") for result in results), ",.0f")
    seconds = _mean(result.total("time/step") for result in results)
    cells["Time"] = "" if seconds is None else str(timedelta(seconds=round(seconds)))
    return cells


def _questions(pool: Pool) -> str:
    count = len(pool.questions) or min(len(result.verdicts) for result in pool.evaluated or pool.results)
    graded = len(pool.scores(ACCURACY))
    if 0 < graded < count:
        return f"{count:,} ({graded:,} with answers)"
    return f"{count:,}" if count else ""


def _difference_in_points(pool: Pool, first: Pool | None, figure: str) -> str:
    if first is None or (paired := pool.lead_over(first, figure)) is None:
        return ""
    lead, margin = paired
    lead, low, high = (100 * max(-1.0, min(1.0, share)) for share in (lead, lead - margin, lead + margin))
    # The cell says so itself, since a table is often copied without its notes.
    caveat = ", scored otherwise" if pool.is_scored_otherwise(first, scores.ACCURACY) else ""
    return f"{lead:+z.1f} ({low:+z.1f} to {high:+z.1f}){caveat}"


def _difference_in_divergence(pool: Pool, first: Pool | None) -> str:
    if first is None or (paired := pool.divergence_over(first)) is None:
        return ""
    if pool.is_scored_otherwise(first, scores.DIVERGENCE):
        return "not comparable"
    lead, margin = paired
    # All three numbers get the decimals that give the largest of them three digits.
    largest = abs(lead) + (margin or 0)
    decimals = max(0, 2 - math.floor(math.log10(largest))) if largest else 0
    style = f"+z.{decimals}f"
    if margin is None:
        return f"{lead:{style}} (too few questions for an interval)"
    return f"{lead:{style}} ({lead - margin:{style}} to {lead + margin:{style}})"


def _mean(values: Iterable[float | None]) -> float | None:
    return fmean(known) if (known := [value for value in values if value is not None]) else None


def _number(value: float | None, style: str) -> str:
    return "" if value is None else format(value, style)
