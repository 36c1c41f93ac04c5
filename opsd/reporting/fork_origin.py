"""The file fork.json, which records where a forked run came from."""

import json
from dataclasses import dataclass
from pathlib import Path

from opsd.atomic_io import replace_text
from opsd.errors import UserError

FORK_FILE = "fork.json"


@dataclass(frozen=True)
class ForkOrigin:
    """The parent run, checkpoint and step from which a run was forked."""

    run: Path  # the parent's folder, which may since have moved or gone
    checkpoint: Path
    step: int


def read_fork_origin(run_folder: Path) -> ForkOrigin | None:
    """Read a run's fork.json. Return None if the run is not a fork, and raise a `UserError` if the file is damaged."""
    path = run_folder / FORK_FILE
    if not path.exists():
        return None
    try:
        record = json.loads(path.read_bytes())
        return ForkOrigin(Path(record["run"]), Path(record["checkpoint"]), int(record["step"]))
    except (OSError, ValueError, KeyError, TypeError):
        raise UserError(f"{path} is damaged. It should have the `run`, `checkpoint` and `step` of the fork.") from None


def write_fork_origin(run_folder: Path, origin: ForkOrigin) -> None:
    """Write a run's fork.json atomically."""
    record = {"run": str(origin.run), "checkpoint": str(origin.checkpoint), "step": origin.step}
    replace_text(run_folder / FORK_FILE, json.dumps(record, indent=2) + "\n")
