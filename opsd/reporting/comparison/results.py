"""What a comparison takes from a run's folder, or from a file of `opsd eval`: one evaluation, and what it cost."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import fmean
from typing import Any

from opsd.config import scoring_settings
from opsd.errors import UserError
from opsd.reporting.records import PREDICTIONS_FILE, Record
from opsd.reporting.run_record import RunRecord, is_run_folder
from opsd.reporting.verdict_files import read_verdicts, stored_verdicts

ACCURACY = "accuracy"


@dataclass(frozen=True)
class Result:
    name: str
    run: RunRecord | None  # none for the predictions of a model that no run here trained
    step: int | None
    before: float | None  # the accuracy at step 0
    figures: dict[str, float]  # `accuracy`, and `mean@k` if replies were sampled
    verdicts: Sequence[Record]
    is_training: bool = True  # whether the evaluation is the run's own, and not one of `opsd eval`
    scoring: dict[str, Any] | None = None  # its `scoring_settings`, which a file of an earlier `opsd eval` lacks
    accuracies: dict[int, float] = field(default_factory=dict)  # of the run's evaluations up to this one, by step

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
    return verdict["score"] if figure == ACCURACY else verdict.get("samples_score", fmean(verdict["samples_correct"]))


def _from_run(folder: Path, step: int | None, source: str | None) -> Result:
    run = RunRecord.read(folder, str(folder), with_samples=False)
    prefix = f"source/{source}/eval/" if source else "eval/"
    lines = {line["step"]: line for line in run.lines if prefix + ACCURACY in line}
    before = lines[0][prefix + ACCURACY] if 0 in lines else None
    if step is None:
        # The evaluation before training says nothing of a run that has since taken steps.
        step = max(lines.keys() - {0}, default=run.steps)
    scoring = scoring_settings(run.config)
    if step not in lines:
        return Result(str(folder), run, step if step <= run.steps else None, before, {}, (), scoring=scoring)
    own = {name.removeprefix(prefix): value for name, value in lines[step].items() if name.startswith(prefix)}
    figures = {name: value for name, value in own.items() if name == ACCURACY or name.startswith("mean@")}
    verdicts = _of_source(stored_verdicts(folder, step), source)
    accuracies = {earlier: line[prefix + ACCURACY] for earlier, line in lines.items() if earlier <= step}
    return Result(str(folder), run, step, before, figures, verdicts, scoring=scoring, accuracies=accuracies)


def _from_predictions(path: Path, source: str | None) -> Result:
    if not (every := read_verdicts(path)):
        raise UserError(f"{path} is empty.")
    verdicts = _of_source(every, source)
    samples = len(every[0].get("samples_correct", ()))
    names = [ACCURACY, *[f"mean@{samples}"] * bool(samples)] if verdicts else []
    figures = {name: fmean(score_of(verdict, name) for verdict in verdicts) for name in names}
    run, step = _trained_by(str(every[0].get("model")))
    scoring = every[0].get("scoring")
    if not isinstance(scoring, dict | None) or any(verdict.get("scoring") != scoring for verdict in every):
        raise UserError(f"{path} does not have the same `scoring` settings on every line, so it is not one evaluation.")
    return Result(str(path), run, step, None, figures, verdicts, is_training=False, scoring=scoring)


def _trained_by(model: str) -> tuple[RunRecord | None, int | None]:
    found = re.fullmatch(r"(.+)/(?:final|checkpoints/step-(\d+))", model)
    if not found or not is_run_folder(Path(found[1])):
        return None, None
    run = RunRecord.read(Path(found[1]), f"{Path(found[1]).name}, in training", with_samples=False)
    return run, int(found[2] or run.steps)


def _of_source(verdicts: Sequence[Record], source: str | None) -> list[Record]:
    return [verdict for verdict in verdicts if source is None or verdict.get("source") == source]
