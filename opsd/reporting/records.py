"""The run folder's JSONL files, whose lines are in order of `step`, and its folders with a file for each step."""

import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from opsd.errors import UserError

METRICS_FILE = "metrics.jsonl"
ROLLOUTS_FILE = "rollouts.jsonl"
PREDICTIONS_FILE = "predictions.jsonl"  # written by `opsd eval`; its lines have no step

Record = Mapping[str, Any]


def append_records(path: Path, records: Iterable[Record]) -> None:
    """Append records to a JSONL file in one write. With no records, the file is not created."""
    lines = "".join(json.dumps(record) + "\n" for record in records)
    if lines:
        with path.open("a") as file:
            file.write(lines)


def read_metrics(run_folder: Path) -> list[Record]:
    """Read the intact lines of a run's metrics.jsonl, or return an empty list if there is no such file."""
    return [record for record, _ in _scan(run_folder / METRICS_FILE)]


def rewind_records(path: Path, step: int) -> None:
    """Truncate a JSONL file after the last record of `step`, for a run that resumes from there.

    That removes the steps which the run will take again, and any half-written line.
    """
    if not path.exists():
        return
    end_offsets = [offset for record, offset in _scan(path) if record["step"] <= step]
    os.truncate(path, max(end_offsets, default=0))


def files_by_step(folder: Path, suffix: str) -> dict[int, Path]:
    """Map each step to its file in a folder, such as `step-000010.json`, in order of step."""
    files = []
    for path in folder.glob(f"*{suffix}"):
        match = re.fullmatch(r"step-(\d+)", path.stem)
        if match:
            files.append((int(match[1]), path))
    return dict(sorted(files))


def rewind_files(folder: Path, suffix: str, last_step: int) -> None:
    """Delete a folder's per-step files for the steps after `last_step`."""
    for step, path in files_by_step(folder, suffix).items():
        if step > last_step:
            path.unlink()


def _scan(path: Path) -> Iterator[tuple[Record, int]]:
    """Yield each intact record of a JSONL file with the byte offset of its end. A missing file yields nothing."""
    try:
        with path.open("rb") as file:
            for line in file:
                if not line.endswith(b"\n"):  # it is still being written, or was cut off
                    break
                try:
                    record = json.loads(line)
                except ValueError:  # a power cut can leave zeros where lines were
                    continue
                if isinstance(record, dict) and isinstance(record.get("step"), int):
                    yield record, file.tell()
    except FileNotFoundError:
        return
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None
