"""The run folder's verdicts/: for each evaluation, a JSONL file with a line for each held-out question."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from opsd.atomic_io import replace_text
from opsd.episode_records import episode_as_text
from opsd.errors import UserError, as_user_error
from opsd.reporting.records import Record, rewind_files

VERDICTS_FOLDER = "verdicts"


def verdicts_path(run_folder: Path, step: int) -> Path:
    return run_folder / VERDICTS_FOLDER / f"step-{step:06d}.jsonl"


def write_verdicts(run_folder: Path, step: int, verdicts: Sequence[Record]) -> None:
    (run_folder / VERDICTS_FOLDER).mkdir(exist_ok=True)
    replace_text(verdicts_path(run_folder, step), "".join(json.dumps(verdict) + "\n" for verdict in verdicts))


def rewind_verdicts(run_folder: Path, last_step: int) -> None:
    rewind_files(run_folder / VERDICTS_FOLDER, ".jsonl", last_step)


def stored_verdicts(run_folder: Path, step: int) -> list[Record]:
    """Empty for an evaluation of version 0.1.0, which kept none."""
    path = verdicts_path(run_folder, step)
    return read_verdicts(path) if path.exists() else []


def read_verdicts(path: Path) -> list[Record]:
    """Read a file of verdicts, or a predictions.jsonl. A verdict has a `score` only if its row has an answer."""
    with as_user_error(f"Cannot read {path}", OSError):
        lines = path.read_bytes().splitlines()
    verdicts: list[Record] = []
    for number, line in enumerate(lines, start=1):
        try:
            if line.strip():
                verdicts.append(_checked(json.loads(line)))
        except (ValueError, KeyError, TypeError, AttributeError):
            raise UserError(f"{path}, line {number}: this is no verdict of training or of opsd eval.") from None
    return verdicts


def _checked(verdict: dict[str, Any]) -> Record:
    """Return the verdict with its figures as numbers. Raise if it is something else, such as a row of data."""
    if "episode" in verdict:
        episode_as_text(verdict["episode"])  # so that a damaged one is named by its line, and fails no page
    if "divergence" in verdict:
        verdict = verdict | {"divergence": float(verdict["divergence"]), "tokens": int(verdict["tokens"])}
    if "correct" not in verdict:
        if verdict["answers"] or not isinstance(verdict["text"], str):
            raise ValueError
        return verdict
    score = float(verdict.get("score", verdict["correct"]))  # version 0.1.0 wrote no `score`
    if not 0 <= score <= 1:
        raise ValueError
    return verdict | {"score": score}
