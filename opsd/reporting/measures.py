"""The settings that decide each held-out metric. Two results are of one measure only where these agree."""

from collections.abc import Mapping
from typing import Any

from opsd.config import Config, hide_secrets, scoring_settings, without_credentials
from opsd.scores import ACCURACY, DIVERGENCE, DRIFT

Settings = dict[str, Any]  # by dotted key

# How the keys begin that count for one metric alone. All others decide the replies.
_ACCURACY_ONLY = ("data.answer_match", "reward.", "eval.temperature", "eval.top_")
_DIVERGENCE_ONLY = ("loss.", "teacher", "data.teacher_column", "student.model")

_FORMULA = ("beta", "temperature", "clip", "top_k", "top_k_by", "top_k_tail", "sampled_token")
_PLACEMENT = {"placement", "offload", "url", "timeout", "retries", "prefix_cache_mb", "dtype"}


def measures_of_run(config: Config) -> dict[str, Settings]:
    """Map each held-out metric to the settings under which a run measures it, without their secrets."""
    scoring = scoring_settings(config) | _divergence_settings(config)
    if config.teacher.model == "self":
        scoring["student.model"] = config.student.model
    measures = measures_in(scoring, config.output_dir)
    measures[DRIFT] = {
        "eval.retain": hide_secrets(without_credentials(config.resolved()))["eval"]["retain"],
        "eval.max_new_tokens": scoring["eval.max_new_tokens"],
        "student.model": config.student.model,
    }
    return measures


def measures_in(scoring: Mapping[str, Any], scored: str) -> dict[str, Settings]:
    """Divide settings of evaluation among the metrics that they decide. `scored` names the run or the model."""
    measures = {ACCURACY: {key: value for key, value in scoring.items() if not key.startswith(_DIVERGENCE_ONLY)}}
    if any(key.startswith(_DIVERGENCE_ONLY) for key in scoring):
        measures[DIVERGENCE] = {key: value for key, value in scoring.items() if not key.startswith(_ACCURACY_ONLY)}
        if scoring.get("teacher.model") in ("live", "ema"):
            measures[DIVERGENCE]["the student that the teacher follows"] = scored
    return measures


def _divergence_settings(config: Config) -> Settings:
    stated = hide_secrets(without_credentials(config.resolved()))
    settings = {f"loss.{name}": stated["loss"][name] for name in _FORMULA}
    settings["data.teacher_column"] = config.data.teacher_column
    teachers = {"teacher": stated["teacher"]}
    if config.data.teacher_column:
        teachers |= {f"teachers.{name}": teacher for name, teacher in stated["teachers"].items()}
    for role, teacher in teachers.items():
        settings |= {f"{role}.{name}": value for name, value in teacher.items() if name not in _PLACEMENT}
    return settings
