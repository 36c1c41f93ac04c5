"""The run folder's verdicts/, which has a JSONL file for each evaluation.

A verdict is one line of such a file: a held-out question, the model's reply to it, and how that was scored.
"""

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
    """Return the path of the verdicts of the evaluation at a step."""
    return run_folder / VERDICTS_FOLDER / f"step-{step:06d}.jsonl"


def write_verdicts(run_folder: Path, step: int, verdicts: Sequence[Record]) -> None:
    """Write an evaluation's verdicts to its file atomically, one a line."""
    (run_folder / VERDICTS_FOLDER).mkdir(exist_ok=True)
    replace_text(verdicts_path(run_folder, step), "".join(json.dumps(verdict) + "\n" for verdict in verdicts))


def rewind_verdicts(run_folder: Path, last_step: int) -> None:
    """Delete the verdicts of the evaluations after `last_step`, which a resumed run will repeat."""
    rewind_files(run_folder / VERDICTS_FOLDER, ".jsonl", last_step)


def stored_verdicts(run_folder: Path, step: int) -> list[Record]:
    """Read the verdicts of the evaluation at a step, or return an empty list if there is no file.

    Version 0.1.0 wrote no verdicts.
    """
    path = verdicts_path(run_folder, step)
    return read_verdicts(path) if path.exists() else []


def read_verdicts(path: Path) -> list[Record]:
    """Read a file of verdicts or a predictions.jsonl, and raise a `UserError` that names any invalid line.

    A verdict has a `score` only if its row has a gold answer.
    """
    with as_user_error(f"Cannot read {path}", OSError):
        lines = path.read_bytes().splitlines()
    verdicts: list[Record] = []
    for number, line in enumerate(lines, start=1):
        try:
            if line.strip():
                verdicts.append(_validate_verdict(json.loads(line)))
        except (ValueError, KeyError, TypeError, AttributeError):
            raise UserError(f"{path}, line {number}: this is no verdict of training or of opsd eval.") from None
    return verdicts


def _validate_verdict(verdict: dict[str, Any]) -> Record:
    """Validate a verdict, and return it with its score and divergence as numbers.

    Any other JSON, such as a row of data, raises one of the built-in errors that `read_verdicts` catches.
    """
    if "episode" in verdict:
        episode_as_text(verdict["episode"])  # a damaged episode should fail here, by its line, and not in a page
    if "divergence" in verdict:
        verdict = verdict | {"divergence": float(verdict["divergence"]), "tokens": int(verdict["tokens"])}
    if "correct" not in verdict:  # only the reply to a row without a gold answer may be ungraded
        if verdict["answers"] or not isinstance(verdict["text"], str):
            raise ValueError
        return verdict
    score = float(verdict.get("score", verdict["correct"]))  # version 0.1.0 wrote no `score`
    if not 0 <= score <= 1:
        raise ValueError
    return verdict | {"score": score}
