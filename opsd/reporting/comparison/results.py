"""What a comparison takes from a run's folder, or from a file of `opsd eval`: one evaluation, and what it cost."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import fmean

from opsd import scores
from opsd.errors import UserError
from opsd.reporting.intervals import TokenSum, token_mean
from opsd.reporting.measures import Settings, measures_in, measures_of_run
from opsd.reporting.records import PREDICTIONS_FILE, Record
from opsd.reporting.run_record import RunRecord, is_run_folder
from opsd.reporting.verdict_files import read_verdicts, stored_verdicts

# A figure is named as its metric is, without `eval/`.
ACCURACY = "accuracy"
DIVERGENCE = "divergence"
DRIFT = "drift"


@dataclass(frozen=True)
class Result:
    name: str
    run: RunRecord | None  # none for the predictions of a model that no run here trained
    step: int | None
    figures: dict[str, float]  # those of accuracy, `mean@k`, divergence and drift that were measured
    verdicts: Sequence[Record]
    measures: Mapping[str, Settings]  # the settings behind each metric, as far as they are recorded
    is_training: bool = True  # whether the evaluation is the run's own, and not one of `opsd eval`
    scoring: Settings | None = None  # as a file of `opsd eval` records them
    evaluations: Mapping[int, dict[str, float]] = field(default_factory=dict)  # all the run's figures, by step

    @property
    def before(self) -> dict[str, float]:
        """The figures of step 0."""
        return self.evaluations.get(0, {})

    @property
    def scores_so_far(self) -> scores.HeldOutScores:
        """The scores that rank the run's steps, up to this evaluation."""
        return scores.HeldOutScores.of(
            {"step": step} | {f"eval/{name}": value for name, value in figures.items()}
            for step, figures in self.evaluations.items()
            if self.figures and step <= (self.step or 0)
        )

    def total(self, metric: str) -> float | None:
        """Over the steps that led to the evaluation."""
        values = [value for step, value in (self.run.series(metric) if self.run else ()) if step <= (self.step or 0)]
        return sum(values) if values else None


def read_result(path: Path, step: int | None, source: str | None) -> Result:
    """`step` chooses the evaluation, by default the last. `source` narrows it to one held-out set."""
    if not is_run_folder(path) and (path / PREDICTIONS_FILE).is_file():
        return replace(_from_predictions(path / PREDICTIONS_FILE, source), name=str(path))
    return _from_predictions(path, source) if path.is_file() else _from_run(path, step, source)


def score_of(verdict: Record, figure: str) -> float:
    """Return a graded verdict's part in the accuracy, or in `mean@k`."""
    return verdict["score"] if figure == ACCURACY else verdict.get("samples_score", fmean(verdict["samples_correct"]))


def has_figure(verdict: Record, figure: str) -> bool:
    """Return whether a verdict counts in a figure. A row without an answer has no grade."""
    if figure == DIVERGENCE:
        return DIVERGENCE in verdict and verdict["tokens"] > 0
    return "score" in verdict and (figure == ACCURACY or "samples_correct" in verdict)


def divergence_of(verdict: Record) -> TokenSum:
    return TokenSum(verdict[DIVERGENCE] * verdict["tokens"], verdict["tokens"])


def _from_run(folder: Path, step: int | None, source: str | None) -> Result:
    run = RunRecord.read(folder, str(folder), with_samples=False)
    evaluations = {line["step"]: figures for line in run.lines if (figures := _figures_in(line, source))}
    if step is None:
        # The evaluation before training says nothing of a run that has since taken steps.
        step = max(evaluations.keys() - {0}, default=run.steps)
    return Result(
        name=str(folder),
        run=run,
        step=step if step <= run.steps else None,
        figures=evaluations.get(step, {}),
        verdicts=_of_source(stored_verdicts(folder, step), source) if step in evaluations else (),
        measures=measures_of_run(run.config),
        evaluations=evaluations,
    )


def _figures_in(line: Record, source: str | None) -> dict[str, float]:
    prefix = f"source/{source}/eval/" if source else "eval/"
    metrics = {name.removeprefix(prefix): value for name, value in line.items() if name.startswith(prefix)}
    figures = {
        name: value
        for name, value in metrics.items()
        if name in (ACCURACY, DIVERGENCE, DRIFT) or name.startswith("mean@")
    }
    if figures and scores.DRIFT in line:  # it has its own prompts, so it goes with every held-out set
        figures[DRIFT] = line[scores.DRIFT]
    return figures


def _from_predictions(path: Path, source: str | None) -> Result:
    all_verdicts = read_verdicts(path)
    if not all_verdicts:
        raise UserError(f"{path} is empty.")
    scoring = all_verdicts[0].get("scoring")
    if not isinstance(scoring, dict | None) or any(verdict.get("scoring") != scoring for verdict in all_verdicts):
        raise UserError(f"{path} does not have the same `scoring` settings on every line, so it is not one evaluation.")
    model = str(all_verdicts[0].get("model"))
    measures = {} if scoring is None else measures_in(scoring, model)

    verdicts = _of_source(all_verdicts, source)
    samples = max(len(verdict.get("samples_correct", ())) for verdict in all_verdicts)
    figures = {}
    for figure in (ACCURACY, f"mean@{samples}") if samples else (ACCURACY,):
        if graded := [verdict for verdict in verdicts if has_figure(verdict, figure)]:
            figures[figure] = fmean(score_of(verdict, figure) for verdict in graded)
    if sums := [divergence_of(verdict) for verdict in verdicts if has_figure(verdict, DIVERGENCE)]:
        figures[DIVERGENCE] = token_mean(sums)
    run, step = _trained_by(model)
    return Result(str(path), run, step, figures, verdicts, measures, is_training=False, scoring=scoring)


def _trained_by(model: str) -> tuple[RunRecord | None, int | None]:
    found = re.fullmatch(r"(.+)/(?:final|checkpoints/step-(\d+))", model)
    if not found or not is_run_folder(Path(found[1])):
        return None, None
    run = RunRecord.read(Path(found[1]), f"{Path(found[1]).name}, in training", with_samples=False)
    return run, int(found[2] or run.steps)


def _of_source(verdicts: Sequence[Record], source: str | None) -> list[Record]:
    return [verdict for verdict in verdicts if source is None or verdict.get("source") == source]
