"""Separation of a run's new held-out scores from earlier ones that were measured in another way."""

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
    """Return a sentence about each setting that differs from the `recorded` one and affects a score in `history`."""
    if not any(is_evaluation(line) for line in history):
        return []
    metrics = {name for line in history for name in line}
    earlier_config = build_config(recorded.settings, {})
    earlier_settings = _scoring_settings(earlier_config, metrics)
    movable_keys = _settings_that_name_hashed_files(earlier_config) & _settings_that_name_hashed_files(config)

    changes = []
    for key, value in _scoring_settings(config, metrics).items():
        earlier_value = earlier_settings.get(key, value)
        if key not in movable_keys and value != earlier_value:
            changes.append(f"{key} was {json.dumps(earlier_value)} and is now {json.dumps(value)}")
    return changes


def without_scores(history: Sequence[Record]) -> list[Record]:
    """Return the lines of metrics.jsonl without those of evaluations."""
    return [line for line in history if not is_evaluation(line)]


def set_scores_aside(run_folder: Path, target: Path) -> None:
    """Move a run's evaluations and their verdicts into `target`, with a copy of the checkpoint that was best by them.

    Nothing leaves the run folder before `target` is whole, so a kill loses nothing.
    """
    history = read_metrics(run_folder)
    partial = partial_path(target)
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir()
    evaluations = [line for line in history if is_evaluation(line)]
    replace_text(partial / METRICS_FILE, _as_jsonl(evaluations))
    if (run_folder / VERDICTS_FOLDER).exists():
        shutil.copytree(run_folder / VERDICTS_FOLDER, partial / VERDICTS_FOLDER)
    checkpoints = list_checkpoints(run_folder / "checkpoints")
    best = HeldOutScores.of(history).best_step(checkpoints)
    if best is not None:
        shutil.copytree(checkpoints[best], partial / "checkpoints" / checkpoints[best].name)
    for path in partial.rglob("*"):
        flush(path)
    publish(target)

    replace_text(run_folder / METRICS_FILE, _as_jsonl(without_scores(history)))
    rewind_verdicts(run_folder, -1)  # deletes all of them, even those of step 0


def _scoring_settings(config: Config, metrics: Collection[str]) -> dict[str, Any]:
    """Return the settings that affect the named `metrics`, by key.

    The settings of sampling count if the metrics include a sampled score, whatever `eval.samples` currently is.
    """
    has_samples = any(name.startswith("eval/mean@") for name in metrics)
    evaluation = config.eval.model_copy(update={"samples": int(has_samples)})
    return scoring_settings(config.model_copy(update={"eval": evaluation}), metrics)


def _settings_that_name_hashed_files(config: Config) -> set[str]:
    """Return the keys of the scoring settings that name files which are compared by content, and so may move."""
    keys = {"eval.retain"}
    for role, teacher in config.all_teachers.items():
        is_local_and_frozen = not (teacher.url or teacher.update_rate)
        if is_local_and_frozen:
            keys |= {f"{role}.model", f"{role}.revision"}
    return keys


def _as_jsonl(records: Sequence[Record]) -> str:
    """Serialize records as JSON, one on each line."""
    return "".join(json.dumps(record) + "\n" for record in records)
