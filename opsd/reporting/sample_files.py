"""The run folder's samples/, which has a JSON file for each explained step.

An explained step is one whose first samples are recorded token by token for the report. Older files are thinned out as
the run grows, so their number is bounded.
"""

import json
from pathlib import Path
from typing import Any

from opsd.atomic_io import replace_text
from opsd.config import LoggingSettings
from opsd.errors import UserError
from opsd.reporting.records import files_by_step, rewind_files

SAMPLES_FOLDER = "samples"
FORMAT = 1
MAX_STEPS = 24  # how many steps' files are kept, besides the first and the newest

SampleRecord = dict[str, Any]


def is_explained_step(step: int, steps: int, settings: LoggingSettings) -> bool:
    """Return whether a step's samples are recorded token by token for the report.

    That holds for the first step, for the last of the run's `steps`, and for steps at an interval that starts at
    `logging.rollouts_every` and doubles as the run grows.
    """
    if not settings.rollouts_every or not settings.explained_prompts:
        return False
    return step in (1, steps) or step % _stride(step, settings.rollouts_every) == 0


def write_samples(run_folder: Path, record: SampleRecord, every: int) -> None:
    """Write one step's record to samples/, and delete older files that no longer fall on the current interval.

    `every` is the setting `logging.rollouts_every`. The first step's file is always kept.
    """
    newest_step = record["step"]
    folder = run_folder / SAMPLES_FOLDER
    folder.mkdir(exist_ok=True)
    replace_text(folder / f"step-{newest_step:06d}.json", json.dumps({"format": FORMAT, **record}))
    for step, path in _sample_files(run_folder).items():
        if step not in (1, newest_step) and step % _stride(newest_step, every) != 0:
            path.unlink()


def rewind_samples(run_folder: Path, last_step: int) -> None:
    """Delete the files in samples/ for the steps after `last_step`, which a resumed run will take again."""
    rewind_files(run_folder / SAMPLES_FOLDER, ".json", last_step)


def read_samples(run_folder: Path) -> list[SampleRecord]:
    """Read the records in a run's samples/, in order of step. A damaged file raises a `UserError`."""
    records = []
    for path in _sample_files(run_folder).values():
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
    """Return the interval between kept steps once a run has reached `step`: `every`, doubled until few enough fit."""
    stride = every
    while step > MAX_STEPS * stride:
        stride *= 2
    return stride


def _sample_files(run_folder: Path) -> dict[int, Path]:
    """Map each explained step of a run to its file in samples/, in order of step."""
    return files_by_step(run_folder / SAMPLES_FOLDER, ".json")
