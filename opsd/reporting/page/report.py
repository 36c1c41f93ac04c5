"""The page of `opsd report`, for one run or for several."""

import base64
import hashlib
import json
import os
from collections.abc import Iterator, Sequence
from datetime import timedelta
from pathlib import Path
from statistics import fmean
from typing import Any

from opsd.reporting.intervals import wilson_interval
from opsd.reporting.measures import run_settings_by_metric
from opsd.reporting.page import curves
from opsd.reporting.page.render import write_page
from opsd.reporting.run_record import RunRecord
from opsd.reporting.score_notes import lack_of_gain, mixed_metrics_note, scoring_notes
from opsd.scores import ACCURACY, DIVERGENCE, DRIFT, TEACHER_ACCURACY, HeldOutScores

REPORT_FILE = "report.html"


def write_report(folders: Sequence[Path], output: Path | None = None) -> Path:
    """Write the HTML report of one or more run folders, and return its path.

    Without `output`, it goes to report.html in the first folder.
    """
    runs = [RunRecord.read(folder, name) for folder, name in zip(folders, _run_names(folders), strict=True)]
    output = output or folders[0] / REPORT_FILE
    script = Path(__file__).with_name("samples.js").read_text(encoding="utf-8")
    # The page's content security policy allows only the script with this hash to run.
    script_digest = hashlib.sha256(script.encode()).digest()
    write_page(
        output,
        REPORT_FILE,
        runs=runs,
        summaries=[_summarize_run(run) for run in runs],
        notes=list(_comparability_notes(runs)),
        sections=curves.charts_by_section(runs, range(len(runs))),
        settings=_settings_rows(runs),
        samples=[{"name": run.name, "steps": run.samples} for run in runs if run.samples],
        script=script,
        script_hash=base64.b64encode(script_digest).decode(),
    )
    return output


def _run_names(folders: Sequence[Path]) -> list[str]:
    """Name each run by its folder's path, without the leading part that all of the folders share."""
    paths = [folder.resolve() for folder in folders]
    common_parent = os.path.commonpath([path.parent for path in paths])
    return [str(path.relative_to(common_parent)) for path in paths]


def _summarize_run(run: RunRecord) -> dict[str, Any]:
    """Return the headline figures that the top of the report shows for a run. One that it lacks is None."""
    accuracy_by_step = dict(run.series(ACCURACY))
    last_step = max(accuracy_by_step, default=0)
    teacher_accuracies = run.series(TEACHER_ACCURACY)
    seconds = sum(value for name in ("time/step", "time/eval") for _, value in run.series(name))
    return {
        "before": _summarize_accuracy(run, 0, accuracy_by_step[0]) if 0 in accuracy_by_step else None,
        "after": _summarize_accuracy(run, last_step, accuracy_by_step[last_step]) if last_step else None,
        "divergence": _summarize_divergence(run),
        "drift": _summarize_drift(run),
        "lack_of_gain": lack_of_gain(HeldOutScores.of(run.lines)),
        "teacher": teacher_accuracies[0][1] if teacher_accuracies else None,
        "kl": _kl_at_start_and_end(run),
        "time": timedelta(seconds=round(seconds)),
    }


def _kl_at_start_and_end(run: RunRecord) -> list[float] | None:
    """Return the mean forward KL over the first and the last tenth of a run, since single steps are noisy."""
    values = [value for _, value in run.series("kl/forward")]
    if not values:
        return None
    window = max(1, len(values) // 10)
    return [fmean(values[:window]), fmean(values[-window:])]


def _summarize_accuracy(run: RunRecord, step: int, accuracy: float) -> dict[str, Any]:
    """Return an accuracy with its number of questions and its 95% interval, which is None without verdicts."""
    count = run.count_graded(step)
    interval = wilson_interval(accuracy, count) if count else None
    return {"step": step, "accuracy": accuracy, "questions": count, "interval": interval}


def _summarize_divergence(run: RunRecord) -> dict[str, Any] | None:
    """Return a run's held-out divergence before training and at its last evaluation, with a caption, or None."""
    scores = HeldOutScores(DIVERGENCE, dict(run.series(DIVERGENCE)))
    best_step = scores.best_step(scores.by_step)
    if best_step is None:
        return None
    last_step = max(scores.by_step)
    before = scores.by_step.get(0) if last_step else None

    opening = "At" if before is None else "Before training, and after"
    caption = f"{opening} step {last_step}"
    prompt_count = len(run.questions(last_step))
    if prompt_count:
        caption += f", on {prompt_count:,} prompt(s)"
    if best_step not in (0, last_step):
        caption += f". It was lowest at step {best_step}: {scores.by_step[best_step]:.3g}"
    return {"before": before, "last": scores.by_step[last_step], "detail": f"{caption}."}


def _summarize_drift(run: RunRecord) -> dict[str, Any] | None:
    """Return a run's last drift from the initial student, with a caption, or None if it was not measured."""
    drifts = run.series(DRIFT)
    if not drifts:
        return None
    step, drift = drifts[-1]
    return {"before": None, "last": drift, "detail": f"KL from the initial student on eval.retain, at step {step}."}


def _comparability_notes(runs: Sequence[RunRecord]) -> Iterator[str]:
    """Yield the caveats on comparing these runs' held-out scores: different metrics, settings or questions."""
    evaluated_runs = []
    last_steps = []
    for run in runs:
        scores = HeldOutScores.of(run.lines)
        if scores.by_step:
            evaluated_runs.append(run)
            last_steps.append(max(scores.by_step))

    graded_names = [run.name for run in evaluated_runs if run.series(ACCURACY)]
    ungraded_names = [run.name for run in evaluated_runs if run.name not in graded_names]
    note = mixed_metrics_note(graded_names, ungraded_names)
    if note:
        yield note

    for metric in (ACCURACY, DIVERGENCE, DRIFT):
        named_settings = [(run.name, run_settings_by_metric(run.config)[metric]) for run in runs if run.series(metric)]
        yield from scoring_notes(metric, named_settings)

    if len(evaluated_runs) < 2:
        return
    keys_by_run = [run.questions(step) for run, step in zip(evaluated_runs, last_steps, strict=True)]
    first_keys = keys_by_run[0]
    for run, keys in zip(evaluated_runs, keys_by_run, strict=True):
        if not keys:
            yield f"{run.name} has no record of its questions, so they may not be those of the other runs."
        elif first_keys and keys != first_keys:
            yield f"{run.name} and {evaluated_runs[0].name} were not evaluated on the same questions."


def _settings_rows(runs: Sequence[RunRecord]) -> list[tuple[str, list[str], bool]]:
    """Return (key, its JSON value in each run, whether they differ) for each setting, with those that differ first."""
    settings_by_run = [run.settings for run in runs]
    keys = dict.fromkeys(key for settings in settings_by_run for key in settings)
    differing_rows = []
    equal_rows = []
    for key in keys:
        values = [json.dumps(settings.get(key), ensure_ascii=False) for settings in settings_by_run]
        if len(set(values)) > 1:
            differing_rows.append((key, values, True))
        else:
            equal_rows.append((key, values, False))
    return differing_rows + equal_rows
