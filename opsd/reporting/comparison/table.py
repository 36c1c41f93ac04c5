"""The comparison as cells and notes, which the terminal and the page both show."""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import timedelta
from statistics import fmean
from typing import Any

from opsd.errors import as_plain_text
from opsd.reporting.comparison.pools import Pool, can_be_paired, differences
from opsd.reporting.comparison.results import ACCURACY, Result
from opsd.reporting.score_notes import lack_of_gain, scoring_notes
from opsd.scores import HeldOutScores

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
    notes: list[str]
    legend: str

    def as_markdown(self) -> str:
        lines = [self.header, *(row.cells for row in self.rows)]
        lines = [[as_plain_text(cell).replace("|", "\\|").replace("\n", "\\n") for cell in line] for line in lines]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        lines.insert(1, ["-" * width for width in widths])
        table = "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)
        return "\n".join([table, *[""] * bool(self.notes), *(f"- {as_plain_text(note)}" for note in self.notes)])


def table_of(pools: Sequence[Pool], with_settings: bool = True) -> Table:
    """A row for each run, and one more for each pool of several."""
    results = [result for pool in pools for result in pool.results]
    figures = list(dict.fromkeys([ACCURACY, *(name for result in results for name in result.figures)]))
    differing, long = differences(results) if with_settings else {}, dict[str, str]()
    columns = [iter([_shown(value, long) for value in values]) for values in differing.values()]
    rows = []
    for number, pool in enumerate(pools):
        first = pools[0] if number else None
        for result in pool.results:
            settings = [next(column) if result.run else "" for column in columns]
            rows.append(Row(number, False, [result.name, *settings, *_measured(Pool([result]), first, figures)]))
        if len(pool.results) > 1:
            settings = ["" if key == "seed" else cell for key, cell in zip(differing, settings, strict=True)]
            name = f"{len(pool.having(ACCURACY) or pool.results)} seeds pooled"
            rows.append(Row(number, True, [name, *settings, *_measured(pool, first, figures)]))
    scored = ["Accuracy (95% interval)", "Paired difference"]
    scored += [title for name in figures[1:] for title in (f"{name} (95% interval)", f"Paired difference in {name}")]
    header = ["Run", *differing, "Step", "Questions", "Before", *scored, "Tokens", "Time"]
    legend = (
        f"A difference is in points, from {pools[0].name}, on the same questions. An interval that holds 0 does not "
        "tell the runs apart. Tokens are those sampled in training, and time is that of its steps."
    )
    return Table(header, rows, [*(f"{mark} is {value}" for value, mark in long.items()), *_notes(pools)], legend)


def _shown(value: Any, long: dict[str, str]) -> str:
    text = value if isinstance(value, str) and value.isprintable() else json.dumps(value, ensure_ascii=False)
    return text if len(text) <= _LONGEST_VALUE else long.setdefault(text, f"[{len(long) + 1}]")


def _measured(pool: Pool, first: Pool | None, figures: Sequence[str]) -> Iterator[str]:
    """Of a pool, tokens and time are those of its mean run."""
    results = pool.having(ACCURACY) or pool.results
    steps = sorted({result.step for result in results if result.step is not None})
    yield " to ".join(map(str, dict.fromkeys(steps[:1] + steps[-1:])))
    yield f"{count:,}" if (count := len(pool.questions) or min(len(each.verdicts) for each in results)) else ""
    yield "" if (before := _mean(result.before for result in results)) is None else f"{before:.1%}"
    for figure in figures:
        yield pool.describe(figure)
        yield _difference(pool, first, figure) if first else ""
    tokens, seconds = (_mean(each.total(name) for each in results) for name in ("completion/tokens", "time/step"))
    yield "" if tokens is None else f"{tokens:,.0f}"
    yield "" if seconds is None else str(timedelta(seconds=round(seconds)))


def _difference(pool: Pool, first: Pool, figure: str) -> str:
    lead = pool.lead_over(first, figure)
    if lead is None:
        return ""
    # The cell says so itself, since a table is often copied without its notes.
    caveat = ", scored otherwise" if pool.is_scored_otherwise(first) else ""
    return _in_points(*lead) + caveat


def _mean(values: Iterable[float | None]) -> float | None:
    return fmean(known) if (known := [value for value in values if value is not None]) else None


def _in_points(lead: float, margin: float) -> str:
    lead, low, high = (100 * max(-1.0, min(1.0, each)) for each in (lead, lead - margin, lead + margin))
    return f"{lead:+z.1f} ({low:+z.1f} to {high:+z.1f})"


def _notes(pools: Sequence[Pool]) -> Iterator[str]:
    first = pools[0]
    yield from _notes_on_scoring(pools)
    for pool in pools:
        yield from filter(None, map(_what_is_lacking, pool.results))
        for result in pool.results:
            if note := lack_of_gain(HeldOutScores("eval/accuracy", result.accuracies)):
                yield f"{result.name}: {note}"
        if pool.questions and any(len(given) < len(pool.having(ACCURACY)) for given in pool.questions.values()):
            yield f"The seeds of {pool.name} were not evaluated on the same questions. Their pool has those of all."
        if pool.questions and first.questions and pool.questions.keys() != first.questions.keys():
            shared = len(pool.questions.keys() & first.questions.keys())
            outcome = f"The paired difference is on the {shared:,} that they share." if shared else "They share none."
            yield (
                f"{pool.name} and {first.name} were not evaluated on the same questions: they had "
                f"{len(pool.questions):,} and {len(first.questions):,}. {outcome}"
            )


def _notes_on_scoring(pools: Sequence[Pool]) -> Iterator[str]:
    scored = [pool for pool in pools if any(result.figures or result.before is not None for result in pool.results)]
    yield from scoring_notes([(pool.name, pool.scoring) for pool in scored if pool.scoring is not None])
    unknown = [result.name for pool in scored for result in pool.results if result.scoring is None]
    if unknown and sum(len(pool.results) for pool in scored) > 1:
        yield (
            f"The settings of evaluation are not recorded in {', '.join(unknown)}, so they may differ. "
            "Score again with opsd eval to record them."
        )
    for pool in scored[1:]:
        # Settings do not show that a grader's code was edited, or that another version of opsd graded.
        if not pool.is_scored_otherwise(scored[0]) and (count := pool.count_regraded(scored[0])):
            yield (
                f"{pool.name} and {scored[0].name} got different scores for the same reply to {count:,} question(s), "
                "so their graders do not agree."
            )


def _what_is_lacking(result: Result) -> str | None:
    if result.run and result.step is None:
        return f"{result.name} has only {result.run.steps} step(s)."
    if not result.figures:
        return f"{result.name} has no held-out accuracy at step {result.step}." if result.run else None
    if not can_be_paired(result):
        return (
            f"{result.name} has no record of its questions, so it cannot be paired, and they may not be those of the "
            "others. Score its model with opsd eval, and give that predictions.jsonl in its place."
        )
    if result.run and result.is_training and not result.run.finished:
        return f"{result.name} is not finished."
    return None
