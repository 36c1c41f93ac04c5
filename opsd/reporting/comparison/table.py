"""The comparison's table, as cells and notes that both the terminal and the page show."""

import json
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from statistics import fmean
from typing import Any

from opsd import scores
from opsd.errors import as_plain_text
from opsd.reporting.comparison.notes import comparison_notes, fork_notes
from opsd.reporting.comparison.pools import Pool
from opsd.reporting.comparison.results import ACCURACY, DIVERGENCE, DRIFT, EvaluationResult
from opsd.reporting.comparison.settings import differences

_MAX_VALUE_CHARACTERS = 40  # a longer value of a setting goes into a footnote


@dataclass(frozen=True)
class TableRow:
    """One row of the table, for a single result or for all the seeds of a pool."""

    pool: int  # the index of its pool, which gives its colour
    is_pooled: bool
    cells: list[str]


@dataclass(frozen=True)
class Table:
    """A comparison as text cells, with the notes and the legend that go with them."""

    header: list[str]
    rows: list[TableRow]
    origins: list[str]  # a sentence for each fork
    notes: list[str]
    legend: str

    def as_markdown(self) -> str:
        """Format the table as Markdown with aligned columns, followed by its notes as a bulleted list."""
        cell_rows = [self.header] + [row.cells for row in self.rows]
        cell_rows = [[_escape_cell(cell) for cell in cells] for cells in cell_rows]
        widths = [max(len(cell) for cell in column) for column in zip(*cell_rows, strict=True)]
        cell_rows.insert(1, ["-" * width for width in widths])

        lines = []
        for cells in cell_rows:
            padded_cells = " | ".join(cell.ljust(width) for cell, width in zip(cells, widths, strict=True))
            lines.append(f"| {padded_cells} |")
        table = "\n".join(lines)

        bullets = "\n".join(f"- {as_plain_text(sentence)}" for sentence in self.origins + self.notes)
        return f"{table}\n\n{bullets}" if bullets else table


def build_comparison_table(pools: Sequence[Pool], with_settings: bool = True) -> Table:
    """Build the comparison's table, with a row for each result and one more for each pool of several seeds.

    Differences are taken from the first pool. With `with_settings`, each setting in which the runs differ gets a
    column.
    """
    results = [result for pool in pools for result in pool.results]
    figures = _figures_shown(results)

    runs = [result.run for result in results if result.run]
    differing_settings = differences(runs) if with_settings else {}
    footnote_marks: dict[str, str] = {}
    # Each iterator gives one setting's cell for each result that has a run, in the order of the rows.
    setting_columns = []
    for values in differing_settings.values():
        cells = [_setting_cell(value, footnote_marks) for value in values]
        setting_columns.append(iter(cells))

    rows = []
    for pool_index, pool in enumerate(pools):
        baseline = pools[0] if pool_index else None
        for result in pool.results:
            setting_cells = [next(column) if result.run else "" for column in setting_columns]
            result_cells = _result_cells(Pool([result]), baseline, figures)
            rows.append(
                TableRow(pool_index, is_pooled=False, cells=[result.name, *setting_cells, *result_cells.values()])
            )
        if len(pool.results) > 1:
            # The seeds share all other settings, so the last row's cells serve for the pool.
            cells_by_key = zip(differing_settings, setting_cells, strict=True)
            shared_cells = ["" if key == "seed" else cell for key, cell in cells_by_key]
            seed_count = len(pool.evaluated or pool.results)
            pooled_cells = _result_cells(pool, baseline, figures)
            cells = [f"{seed_count} seeds pooled", *shared_cells, *pooled_cells.values()]
            rows.append(TableRow(pool_index, is_pooled=True, cells=cells))

    footnotes = [f"{mark} is {value}" for value, mark in footnote_marks.items()]
    return Table(
        header=["Run", *differing_settings, *result_cells],  # every row's result cells have the same titles
        rows=rows,
        origins=list(fork_notes(results)),
        notes=[*footnotes, *comparison_notes(pools)],
        legend=_legend(pools[0], figures),
    )


def _escape_cell(cell: str) -> str:
    """Escape what would break a cell of a Markdown table: control characters, bars and line breaks."""
    return as_plain_text(cell).replace("|", "\\|").replace("\n", "\\n")


def _figures_shown(results: Sequence[EvaluationResult]) -> list[str]:
    """Return the figures that any result has, in the order of their columns, or just accuracy if there are none."""
    present = dict.fromkeys(figure for result in results for figure in result.figures | result.before)
    mean_at_k = [figure for figure in present if figure.startswith("mean@")]
    return [figure for figure in (ACCURACY, *mean_at_k, DIVERGENCE, DRIFT) if figure in present] or [ACCURACY]


def _legend(baseline: Pool, figures: Sequence[str]) -> str:
    """Return the sentences that explain the table's columns, for the figures that it shows."""
    sentences = [f"A difference is from {baseline.name}, on the same questions."]
    if ACCURACY in figures:
        sentences.append("That of accuracy is in points.")
    if DIVERGENCE in figures:
        sentences.append("A lower divergence is closer to the teacher.")
    sentences.append("A 95% interval that holds 0 does not tell the runs apart.")
    if DRIFT in figures:
        sentences.append("Drift is the KL from the initial student on eval.retain.")
    sentences.append("Tokens are those sampled in training, and time is that of its steps.")
    return " ".join(sentences)


def _setting_cell(value: Any, footnote_marks: dict[str, str]) -> str:
    """Format a setting's value for a cell.

    A long value is replaced by a footnote mark such as `[1]`, which is recorded in `footnote_marks` under its text.
    """
    is_plain_text = isinstance(value, str) and value.isprintable()
    text = value if is_plain_text else json.dumps(value, ensure_ascii=False)
    if len(text) <= _MAX_VALUE_CHARACTERS:
        return text
    next_number = len(footnote_marks) + 1
    return footnote_marks.setdefault(text, f"[{next_number}]")


def _result_cells(pool: Pool, baseline: Pool | None, figures: Sequence[str]) -> dict[str, str]:
    """Return a row's cells of results and costs, by column title. `baseline` is None in the baseline's own rows.

    A pool's drift, tokens and time are means over its runs.
    """
    results = pool.evaluated or pool.results
    cells = {"Step": _step_cell(results), "Questions": _questions_cell(pool)}
    for figure in figures:
        before = _mean(result.before.get(figure) for result in results)
        if figure == ACCURACY:
            cells["Before"] = _number_cell(before, ".1%")
            cells["Accuracy (95% interval)"] = pool.describe(figure)
            cells["Paired difference"] = _difference_in_points(pool, baseline, figure)
        elif figure == DIVERGENCE:
            cells["Divergence before"] = _number_cell(before, ".4g")
            cells["Divergence"] = _number_cell(pool.divergence, ".4g")
            cells["Paired difference in divergence"] = _difference_in_divergence(pool, baseline)
        elif figure == DRIFT:
            drift = _mean(result.figures.get(figure) for result in results)
            cells["Drift"] = _number_cell(drift, ".4g")
        else:
            cells[f"{figure} (95% interval)"] = pool.describe(figure)
            cells[f"Paired difference in {figure}"] = _difference_in_points(pool, baseline, figure)

    tokens = _mean(result.total("completion/tokens") for result in results)
    cells["Tokens"] = _number_cell(tokens, ",.0f")
    seconds = _mean(result.total("time/step") for result in results)
    cells["Time"] = "" if seconds is None else str(timedelta(seconds=round(seconds)))
    return cells


def _step_cell(results: Sequence[EvaluationResult]) -> str:
    """Format the step at which these results were evaluated, or the range of steps if they differ."""
    steps = sorted({result.step for result in results if result.step is not None})
    if not steps:
        return ""
    if len(steps) == 1:
        return str(steps[0])
    return f"{steps[0]} to {steps[-1]}"


def _questions_cell(pool: Pool) -> str:
    """Format a pool's number of held-out questions, adding how many have gold answers if only some do."""
    count = len(pool.questions) or min(len(result.verdicts) for result in pool.evaluated or pool.results)
    graded_count = len(pool.scores(ACCURACY))
    if 0 < graded_count < count:
        return f"{count:,} ({graded_count:,} with answers)"
    return f"{count:,}" if count else ""


def _difference_in_points(pool: Pool, baseline: Pool | None, figure: str) -> str:
    """Format a pool's paired difference from the baseline in percentage points, with its 95% interval.

    The cell is empty if there is no baseline, or no question to pair.
    """
    if baseline is None:
        return ""
    paired_difference = pool.lead_over(baseline, figure)
    if paired_difference is None:
        return ""
    lead, margin = paired_difference
    points = _as_points(lead)
    low = _as_points(lead - margin)
    high = _as_points(lead + margin)
    # The caveat goes in the cell itself, since a table is often copied without its notes.
    caveat = ", scored otherwise" if pool.is_scored_differently(baseline, scores.ACCURACY) else ""
    return f"{points:+z.1f} ({low:+z.1f} to {high:+z.1f}){caveat}"


def _as_points(difference: float) -> float:
    """Convert a difference of two proportions to percentage points, clamped to between -100 and 100."""
    return 100 * max(-1.0, min(1.0, difference))


def _difference_in_divergence(pool: Pool, baseline: Pool | None) -> str:
    """Format a pool's paired difference in divergence from the baseline, with its 95% interval.

    The cell is empty if there is no baseline, or no question to pair.
    """
    if baseline is None:
        return ""
    paired_difference = pool.divergence_over(baseline)
    if paired_difference is None:
        return ""
    if pool.is_scored_differently(baseline, scores.DIVERGENCE):
        return "not comparable"

    lead, margin = paired_difference
    # All three numbers get the decimals that give the largest of them three digits.
    largest = abs(lead) + (margin or 0)
    decimals = max(0, 2 - math.floor(math.log10(largest))) if largest else 0
    style = f"+z.{decimals}f"
    if margin is None:
        return f"{lead:{style}} (too few questions for an interval)"
    return f"{lead:{style}} ({lead - margin:{style}} to {lead + margin:{style}})"


def _mean(values: Iterable[float | None]) -> float | None:
    """Return the mean of the values that are not None, or None if there are no such values."""
    known_values = [value for value in values if value is not None]
    return fmean(known_values) if known_values else None


def _number_cell(value: float | None, style: str) -> str:
    """Format a number by the format specification `style`, or return an empty cell for None."""
    return "" if value is None else format(value, style)
