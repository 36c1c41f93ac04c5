"""The run folder's samples/: a JSON file for each explained step. Older ones thin out, so their number is bounded."""

import json
from pathlib import Path
from typing import Any

from opsd.atomic_io import replace_text
from opsd.config import LoggingSettings
from opsd.errors import UserError
from opsd.reporting.records import files_by_step, rewind_files

SAMPLES_FOLDER = "samples"
FORMAT = 1
MOST_STEPS = 24  # besides the first and the newest

SampleRecord = dict[str, Any]


def is_explained(step: int, steps: int, settings: LoggingSettings) -> bool:
    if not settings.rollouts_every or not settings.explained_prompts:
        return False
    return step in (1, steps) or step % _stride(step, settings.rollouts_every) == 0


def write_samples(run_folder: Path, record: SampleRecord, every: int) -> None:
    newest = record["step"]
    (run_folder / SAMPLES_FOLDER).mkdir(exist_ok=True)
    replace_text(run_folder / SAMPLES_FOLDER / f"step-{newest:06d}.json", json.dumps({"format": FORMAT, **record}))
    for step, path in _files(run_folder).items():
        if step not in (1, newest) and step % _stride(newest, every):
            path.unlink()


def rewind_samples(run_folder: Path, last_step: int) -> None:
    rewind_files(run_folder / SAMPLES_FOLDER, ".json", last_step)


def read_samples(run_folder: Path) -> list[SampleRecord]:
    """In order of step."""
    records = []
    for path in _files(run_folder).values():
        try:
            record = json.loads(path.read_bytes())
            version = record["format"]
        except FileNotFoundError:  # a running job has just thinned it out
            continue
        except (OSError, ValueError, KeyError, TypeError):
            raise UserError(f"{path} is damaged. Delete it to go on without that step's samples.") from None
        if version != FORMAT:
            raise UserError(f"{path} has format {version}, and this version of opsd reads format {FORMAT}.")
        records.append(record)
    return records


def _stride(step: int, every: int) -> int:
    while step > MOST_STEPS * every:
        every *= 2
    return every


def _files(run_folder: Path) -> dict[int, Path]:
    return files_by_step(run_folder / SAMPLES_FOLDER, ".json")
