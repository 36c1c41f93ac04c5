"""The page of a run, or of several."""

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
from opsd.reporting.measures import measures_of_run
from opsd.reporting.page import curves
from opsd.reporting.page.render import write_page
from opsd.reporting.run_record import RunRecord
from opsd.reporting.score_notes import lack_of_gain, mixed_ranking, scoring_notes
from opsd.scores import ACCURACY, DIVERGENCE, DRIFT, TEACHER_ACCURACY, HeldOutScores

REPORT_FILE = "report.html"


def write_report(folders: Sequence[Path], output: Path | None = None) -> Path:
    """By default into the first run's folder."""
    runs = [RunRecord.read(folder, name) for folder, name in zip(folders, _names(folders), strict=True)]
    output = output or folders[0] / REPORT_FILE
    script = Path(__file__).with_name("samples.js").read_text(encoding="utf-8")
    write_page(
        output,
        REPORT_FILE,
        runs=runs,
        summaries=[_summary(run) for run in runs],
        notes=list(_notes(runs)),
        sections=curves.charts_by_section(runs, range(len(runs))),
        settings=_settings_rows(runs),
        samples=[{"name": run.name, "steps": run.samples} for run in runs if run.samples],
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
    return output


def _names(folders: Sequence[Path]) -> list[str]:
    """As much of each path as tells it from the others."""
    paths = [folder.resolve() for folder in folders]
    shared = os.path.commonpath([path.parent for path in paths])
    return [str(path.relative_to(shared)) for path in paths]


def _summary(run: RunRecord) -> dict[str, Any]:
    accuracies, teacher, kl = (run.series(name) for name in (ACCURACY, TEACHER_ACCURACY, "kl/forward"))
    seconds = sum(value for name in ("time/step", "time/eval") for _, value in run.series(name))
    ends = max(1, len(kl) // 10)  # single steps are noisy
    by_step = dict(accuracies)
    last_step = max(by_step, default=0)
    return {
        "before": _evaluation(run, 0, by_step[0]) if 0 in by_step else None,
        "after": _evaluation(run, last_step, by_step[last_step]) if last_step else None,
        "divergence": _divergence(run),
        "drift": _drift(run),
        "lack_of_gain": lack_of_gain(HeldOutScores.of(run.lines)),
        "teacher": teacher[0][1] if teacher else None,
        "kl": [fmean(value for _, value in part) for part in (kl[:ends], kl[-ends:])] if kl else None,
        "time": timedelta(seconds=round(seconds)),
    }


def _evaluation(run: RunRecord, step: int, accuracy: float) -> dict[str, Any]:
    count = run.count_graded(step)
    interval = wilson_interval(accuracy, count) if count else None
    return {"step": step, "accuracy": accuracy, "questions": count, "interval": interval}


def _divergence(run: RunRecord) -> dict[str, Any] | None:
    scores = HeldOutScores(DIVERGENCE, dict(run.series(DIVERGENCE)))
    best_step = scores.best_step(scores.by_step)
    if best_step is None:
        return None
    last_step = max(scores.by_step)
    detail = f"{'Before training, and after' if last_step and 0 in scores.by_step else 'At'} step {last_step}"
    if count := len(run.questions(last_step)):
        detail += f", on {count:,} prompt(s)"
    if best_step not in (0, last_step):
        detail += f". It was lowest at step {best_step}: {scores.by_step[best_step]:.3g}"
    before = scores.by_step.get(0) if last_step else None
    return {"before": before, "last": scores.by_step[last_step], "detail": f"{detail}."}


def _drift(run: RunRecord) -> dict[str, Any] | None:
    drifts = run.series(DRIFT)
    if not drifts:
        return None
    step, drift = drifts[-1]
    return {"before": None, "last": drift, "detail": f"KL from the initial student on eval.retain, at step {step}."}


def _notes(runs: Sequence[RunRecord]) -> Iterator[str]:
    """Yield the reasons why the runs' held-out figures, which share a chart, are not of one measure."""
    scores = [(run, HeldOutScores.of(run.lines)) for run in runs]
    last_steps = [(run, max(ranked.by_step)) for run, ranked in scores if ranked.by_step]
    evaluated = [run for run, _ in last_steps]
    graded = [run.name for run in evaluated if run.series(ACCURACY)]
    if note := mixed_ranking(graded, [run.name for run in evaluated if run.name not in graded]):
        yield note
    for metric in (ACCURACY, DIVERGENCE, DRIFT):
        measured = [run for run in runs if run.series(metric)]
        yield from scoring_notes(metric, [(run.name, measures_of_run(run.config)[metric]) for run in measured])
    if len(evaluated) < 2:
        return
    questions = [run.questions(step) for run, step in last_steps]
    for run, keys in zip(evaluated, questions, strict=True):
        if not keys:
            yield f"{run.name} has no record of its questions, so they may not be those of the other runs."
        elif questions[0] and keys != questions[0]:
            yield f"{run.name} and {evaluated[0].name} were not evaluated on the same questions."


def _settings_rows(runs: Sequence[RunRecord]) -> list[tuple[str, list[str], bool]]:
    """Each key, its value in each run, and whether they differ. Those that do come first."""
    settings = [run.settings for run in runs]
    keys = dict.fromkeys(key for each in settings for key in each)
    values = {key: [json.dumps(each.get(key), ensure_ascii=False) for each in settings] for key in keys}
    return sorted(((key, own, len(set(own)) > 1) for key, own in values.items()), key=lambda row: not row[2])
