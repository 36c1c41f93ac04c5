"""Keeps held-out scores that were measured in another way apart from a run's new ones."""

import json
import shutil
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from opsd.atomic_io import flush, partial_path, publish, replace_text
from opsd.checkpoints import RunIdentity, list_checkpoints
from opsd.config import Config, build_config, scoring_settings
from opsd.reporting import METRICS_FILE, VERDICTS_FOLDER, Record, read_metrics, rewind_verdicts
from opsd.scores import HeldOutScores, is_evaluation


def changed_scoring_settings(recorded: RunIdentity, config: Config, history: Sequence[Record]) -> list[str]:
    """Return a sentence about each changed setting that a score in `history` depends on."""
    if not any(map(is_evaluation, history)):
        return []
    metrics = {name for line in history for name in line}
    earlier_config = build_config(recorded.settings, {})
    earlier = _scoring_settings(earlier_config, metrics)
    known_by_content = _keys_of_files(earlier_config) & _keys_of_files(config)
    return [
        f"{key} was {json.dumps(earlier[key])} and is now {json.dumps(value)}"
        for key, value in _scoring_settings(config, metrics).items()
        if key not in known_by_content and value != earlier.get(key, value)
    ]


def without_scores(history: Sequence[Record]) -> list[Record]:
    """Return the lines of metrics.jsonl that are no evaluations."""
    return [line for line in history if not is_evaluation(line)]


def set_scores_aside(run_folder: Path, target: Path) -> None:
    """Move a run's evaluations and their verdicts into `target`, with a copy of the checkpoint that was best by them.

    Nothing leaves the run folder before `target` is whole, so a kill loses nothing.
    """
    history = read_metrics(run_folder)
    partial = partial_path(target)
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir()
    replace_text(partial / METRICS_FILE, _as_lines([line for line in history if is_evaluation(line)]))
    if (run_folder / VERDICTS_FOLDER).exists():
        shutil.copytree(run_folder / VERDICTS_FOLDER, partial / VERDICTS_FOLDER)
    checkpoints = list_checkpoints(run_folder / "checkpoints")
    best = HeldOutScores.of(history).best_step(checkpoints)
    if best is not None:
        shutil.copytree(checkpoints[best], partial / "checkpoints" / checkpoints[best].name)
    for path in partial.rglob("*"):
        flush(path)
    publish(target)

    replace_text(run_folder / METRICS_FILE, _as_lines(without_scores(history)))
    rewind_verdicts(run_folder, -1)


def _scoring_settings(config: Config, metrics: Collection[str]) -> dict[str, Any]:
    """Return the settings that decide a run's `metrics`. Those of sampling count if it has any sampled score."""
    has_samples = any(name.startswith("eval/mean@") for name in metrics)
    evaluation = config.eval.model_copy(update={"samples": int(has_samples)})
    return scoring_settings(config.model_copy(update={"eval": evaluation}), metrics)


def _keys_of_files(config: Config) -> set[str]:
    """Return the settings that name files which a run's identity knows by their content, and which may thus move."""
    frozen = [role for role, teacher in config.all_teachers.items() if not (teacher.url or teacher.update_rate)]
    return {"eval.retain", *(f"{role}.{name}" for role in frozen for name in ("model", "revision"))}


def _as_lines(records: Sequence[Record]) -> str:
    return "".join(json.dumps(record) + "\n" for record in records)
