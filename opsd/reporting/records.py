"""The run folder's JSONL files, whose lines are in order of `step`."""

import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from opsd.errors import UserError

METRICS_FILE, ROLLOUTS_FILE = "metrics.jsonl", "rollouts.jsonl"
PREDICTIONS_FILE = "predictions.jsonl"  # of `opsd eval`, without steps

Record = Mapping[str, Any]


def append_records(path: Path, records: Iterable[Record]) -> None:
    if lines := "".join(json.dumps(record) + "\n" for record in records):
        with path.open("a") as file:
            file.write(lines)


def read_metrics(run_folder: Path) -> list[Record]:
    return [record for record, _ in _scan(run_folder / METRICS_FILE)]


def rewind_records(path: Path, step: int) -> None:
    """Cuts off what follows `step`: the steps that a resumed run will take again, and any half-written line."""
    if path.exists():
        os.truncate(path, max((end for record, end in _scan(path) if record["step"] <= step), default=0))


def files_by_step(folder: Path, suffix: str) -> dict[int, Path]:
    named = ((re.fullmatch(r"step-(\d+)", path.stem), path) for path in folder.glob(f"*{suffix}"))
    return dict(sorted((int(found[1]), path) for found, path in named if found))


def rewind_files(folder: Path, suffix: str, last_step: int) -> None:
    for step, path in files_by_step(folder, suffix).items():
        if step > last_step:
            path.unlink()


def _scan(path: Path) -> Iterator[tuple[Record, int]]:
    """Each whole record, and the offset of its end."""
    try:
        with path.open("rb") as file:
            while (line := file.readline()).endswith(b"\n"):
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
