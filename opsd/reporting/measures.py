"""The settings on which each held-out metric depends. Two results are comparable only if these agree."""

from collections.abc import Mapping
from typing import Any

from opsd.config import Config, recorded_settings, scoring_settings
from opsd.scores import ACCURACY, DIVERGENCE, DRIFT

Settings = dict[str, Any]  # by dotted key

# The prefixes of the settings that affect only one of the metrics. All others affect the replies, and so both metrics.
_ACCURACY_ONLY = ("data.answer_match", "reward.", "eval.temperature", "eval.top_", "eval.repetition_penalty")
_DIVERGENCE_ONLY = ("loss.", "teacher", "data.teacher_column", "student.model")


def run_settings_by_metric(config: Config) -> dict[str, Settings]:
    """Map each held-out metric to the settings under which a run measures it, with secrets hidden."""
    measures = settings_by_metric(recorded_settings(config, (ACCURACY, DIVERGENCE)), config.output_dir)
    measures[DRIFT] = scoring_settings(config, (DRIFT,)) | {"student.model": config.student.model}
    return measures


def settings_by_metric(scoring: Mapping[str, Any], scored_name: str) -> dict[str, Settings]:
    """Split an evaluation's recorded settings into those that affect accuracy and those that affect divergence.

    The divergence is left out if no setting of its own is recorded. `scored_name` names the run or model that was
    scored. It counts as a setting when the teacher is a live or EMA copy, since each student then has a different
    teacher.
    """
    measures = {ACCURACY: {key: value for key, value in scoring.items() if not key.startswith(_DIVERGENCE_ONLY)}}
    if any(key.startswith(_DIVERGENCE_ONLY) for key in scoring):
        measures[DIVERGENCE] = {key: value for key, value in scoring.items() if not key.startswith(_ACCURACY_ONLY)}
        if scoring.get("teacher.model") in ("live", "ema"):
            measures[DIVERGENCE]["the student that the teacher follows"] = scored_name
    return measures
