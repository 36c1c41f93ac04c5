"""Where a forked run came from, as its fork.json records it."""

import json
from dataclasses import dataclass
from pathlib import Path

from opsd.atomic_io import replace_text
from opsd.errors import UserError

FORK_FILE = "fork.json"


@dataclass(frozen=True)
class ForkOrigin:
    run: Path  # the parent's folder, which may since have moved or gone
    checkpoint: Path
    step: int


def read_fork_origin(run_folder: Path) -> ForkOrigin | None:
    """Return None for a run that is no fork."""
    path = run_folder / FORK_FILE
    if not path.exists():
        return None
    try:
        record = json.loads(path.read_bytes())
        return ForkOrigin(Path(record["run"]), Path(record["checkpoint"]), int(record["step"]))
    except (OSError, ValueError, KeyError, TypeError):
        raise UserError(f"{path} is damaged. It should have the `run`, `checkpoint` and `step` of the fork.") from None


def write_fork_origin(run_folder: Path, origin: ForkOrigin) -> None:
    record = {"run": str(origin.run), "checkpoint": str(origin.checkpoint), "step": origin.step}
    replace_text(run_folder / FORK_FILE, json.dumps(record, indent=2) + "\n")
