"""The reading of one evaluation, and of what it cost to train, from a run's folder or a file of `opsd eval`."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import fmean

from opsd import scores
from opsd.errors import UserError
from opsd.reporting.intervals import TokenSum, token_mean
from opsd.reporting.measures import Settings, run_settings_by_metric, settings_by_metric
from opsd.reporting.records import PREDICTIONS_FILE, Record
from opsd.reporting.run_record import RunRecord, is_run_folder
from opsd.reporting.verdict_files import read_verdicts, stored_verdicts

# A figure is named as its metric is, without `eval/`.
ACCURACY = "accuracy"
DIVERGENCE = "divergence"
DRIFT = "drift"


@dataclass(frozen=True)
class EvaluationResult:
    """One evaluation of one model, which is a row of the comparison's table.

    Attributes:
        name: The path that it was read from, by which the table names it.
        run: The run that trained the model, or None for predictions of a model whose run is not at hand.
        step: The evaluated step, or None if it is unknown or the run has not reached it.
        figures: Those of accuracy, `mean@k`, divergence and drift that were measured.
        verdicts: The record of each held-out question.
        measures: The settings on which each metric depends, as far as they are recorded.
        is_training: Whether this is one of the run's own evaluations, rather than one of `opsd eval`.
        scoring: The settings that a file of `opsd eval` records.
        evaluations: The figures of all of the run's own evaluations, by step.
    """

    name: str
    run: RunRecord | None
    step: int | None
    figures: dict[str, float]
    verdicts: Sequence[Record]
    measures: Mapping[str, Settings]
    is_training: bool = True
    scoring: Settings | None = None
    evaluations: Mapping[int, dict[str, float]] = field(default_factory=dict)

    @property
    def before(self) -> dict[str, float]:
        """The figures before training, at step 0."""
        return self.evaluations.get(0, {})

    @property
    def scores_so_far(self) -> scores.HeldOutScores:
        """The held-out scores by which the run's steps are ranked, up to and including this evaluation."""
        lines = []
        for step, figures in self.evaluations.items():
            if self.figures and step <= (self.step or 0):
                metrics = {f"eval/{name}": value for name, value in figures.items()}
                lines.append({"step": step} | metrics)
        return scores.HeldOutScores.of(lines)

    def total(self, metric: str) -> float | None:
        """Sum a training metric over the steps up to this evaluation, or return None if none of them has it."""
        if self.run is None:
            return None
        values = [value for step, value in self.run.series(metric) if step <= (self.step or 0)]
        return sum(values) if values else None


def read_evaluation(path: Path, step: int | None, source: str | None) -> EvaluationResult:
    """Read one evaluation for a comparison.

    Args:
        path: A run's folder, a predictions file of `opsd eval`, or a folder that holds one.
        step: Which of a run's evaluations to read, or None for the last.
        source: The name of the one held-out set to count, or None for all of them.
    """
    if not is_run_folder(path) and (path / PREDICTIONS_FILE).is_file():
        result = _from_predictions(path / PREDICTIONS_FILE, source)
        return replace(result, name=str(path))
    if path.is_file():
        return _from_predictions(path, source)
    return _from_run(path, step, source)


def score_of(verdict: Record, figure: str) -> float:
    """Return a graded verdict's score: that of its one reply for accuracy, or its samples' mean for `mean@k`."""
    if figure == ACCURACY:
        return verdict["score"]
    return verdict.get("samples_score", fmean(verdict["samples_correct"]))


def has_figure(verdict: Record, figure: str) -> bool:
    """Return whether a verdict counts in a figure. A row without a gold answer counts in the divergence only."""
    if figure == DIVERGENCE:
        return DIVERGENCE in verdict and verdict["tokens"] > 0
    return "score" in verdict and (figure == ACCURACY or "samples_correct" in verdict)


def divergence_of(verdict: Record) -> TokenSum:
    """Convert a verdict's mean divergence to a sum over its reply's tokens, with their number."""
    return TokenSum(verdict[DIVERGENCE] * verdict["tokens"], verdict["tokens"])


def _from_run(folder: Path, step: int | None, source: str | None) -> EvaluationResult:
    """Read a run's evaluation at `step`, or by default its last, for the held-out set `source` or for all."""
    run = RunRecord.read(folder, str(folder), with_samples=False)
    evaluations = {}
    for line in run.lines:
        figures = _figures_in(line, source)
        if figures:
            evaluations[line["step"]] = figures
    if step is None:
        # The evaluation before training says nothing of a run that has since taken steps.
        step = max(evaluations.keys() - {0}, default=run.steps)
    return EvaluationResult(
        name=str(folder),
        run=run,
        step=step if step <= run.steps else None,
        figures=evaluations.get(step, {}),
        verdicts=_filter_by_source(stored_verdicts(folder, step), source) if step in evaluations else (),
        measures=run_settings_by_metric(run.config),
        evaluations=evaluations,
    )


def _figures_in(line: Record, source: str | None) -> dict[str, float]:
    """Return the held-out figures on a line of metrics.jsonl, for the held-out set `source` or for all."""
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


def _from_predictions(path: Path, source: str | None) -> EvaluationResult:
    """Compute a result from the predictions file of `opsd eval`, for the held-out set `source` or for all."""
    all_verdicts = read_verdicts(path)
    if not all_verdicts:
        raise UserError(f"{path} is empty.")
    scoring = all_verdicts[0].get("scoring")
    if not isinstance(scoring, dict | None) or any(verdict.get("scoring") != scoring for verdict in all_verdicts):
        raise UserError(f"{path} does not have the same `scoring` settings on every line, so it is not one evaluation.")
    model = str(all_verdicts[0].get("model"))
    measures = {} if scoring is None else settings_by_metric(scoring, model)

    verdicts = _filter_by_source(all_verdicts, source)
    score_figures = [ACCURACY]
    sample_count = max(len(verdict.get("samples_correct", ())) for verdict in all_verdicts)
    if sample_count:
        score_figures.append(f"mean@{sample_count}")

    figures = {}
    for figure in score_figures:
        question_scores = [score_of(verdict, figure) for verdict in verdicts if has_figure(verdict, figure)]
        if question_scores:
            figures[figure] = fmean(question_scores)
    divergence_sums = [divergence_of(verdict) for verdict in verdicts if has_figure(verdict, DIVERGENCE)]
    if divergence_sums:
        figures[DIVERGENCE] = token_mean(divergence_sums)
    run, step = _find_training_run(model)
    return EvaluationResult(str(path), run, step, figures, verdicts, measures, is_training=False, scoring=scoring)


def _find_training_run(model: str) -> tuple[RunRecord | None, int | None]:
    """Return the run and the step that a model's path belongs to, or (None, None) if it is not in a run's folder."""
    match = re.fullmatch(r"(.+)/(?:final|checkpoints/step-(\d+))", model)  # such as `runs/a/checkpoints/step-000010`
    if not match:
        return None, None
    folder = Path(match[1])
    if not is_run_folder(folder):
        return None, None
    run = RunRecord.read(folder, f"{folder.name}, in training", with_samples=False)
    step = int(match[2]) if match[2] else run.steps
    return run, step


def _filter_by_source(verdicts: Sequence[Record], source: str | None) -> list[Record]:
    """Return the verdicts that belong to the held-out set `source`, or all of them if it is None."""
    return [verdict for verdict in verdicts if source is None or verdict.get("source") == source]
