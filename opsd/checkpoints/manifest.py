"""A checkpoint's manifest, checkpoint.json: which run and step it belongs to, and checksums of its files."""

import json
import logging
import re
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from opsd.distributed import World
from opsd.errors import UserError

log = logging.getLogger(__name__)

FORMAT = 1
MANIFEST = "checkpoint.json"

Seal = tuple[int, int]  # a file's size and CRC-32


class DamagedCheckpoint(UserError):
    """The error for a checkpoint with a missing or changed file."""

    def __init__(self, folder: Path, problem: str) -> None:
        super().__init__(f"The checkpoint {folder} is damaged: {problem}.")
        self.folder = folder
        self.problem = problem


class RunIdentity(BaseModel, frozen=True, extra="forbid"):
    """The record of a job's settings and inputs, from which a later job can tell whether any has changed."""

    settings: dict[str, Any]
    fingerprints: dict[str, str]  # the digest of each part of the run's inputs
    base_model: str  # student.model, as found from any working directory
    dtype: str
    wandb_id: str
    revisions: dict[str, str] = {}  # the commits of the student and the teacher, where they are from the hub
    version: str | None = None  # of opsd. Versions before 0.3.0 wrote none.
    stop_ids: tuple[int, ...] = ()  # those that ended the run's samples. Versions before 0.3.0 recorded none.
    planned_memory: tuple[float, float] | None = None  # a device's bytes and the available ones, if the job planned
    patience_from: int = 0  # `train.patience` counts only the evaluations after this step, which a fork moves on

    @property
    def base_revision(self) -> str | None:
        """The student's revision on the hub, or None for a local folder.

        Version 0.1.0 recorded none, and took weights from the main branch whatever the processor's revision.
        """
        default = None if Path(self.base_model).is_absolute() else "main"
        return self.revisions.get("student", default)


class Manifest(BaseModel, frozen=True, extra="forbid"):
    """The content of checkpoint.json."""

    format: int = FORMAT
    step: int
    rows_drawn: int  # by the end of `step`, which is the run's place in the data
    run: RunIdentity
    files: dict[str, Seal]  # by each file's path in the checkpoint
    checksum: int | None = None  # of the other fields. Version 0.1.0 wrote none.

    def sealed(self) -> "Manifest":
        """Return a copy with `checksum` filled in, ready to be written."""
        document = json.loads(self.model_dump_json())
        return self.model_copy(update={"checksum": _checksum(document)})


def seal(content: bytes) -> Seal:
    """Return the size and CRC-32 of a file's content, by which it is verified later."""
    return len(content), zlib.crc32(content)


def folder_name(step: int) -> str:
    """Return the name of a step's checkpoint folder, such as `step-000050`."""
    return f"step-{step:06d}"


def is_checkpoint(folder: Path) -> bool:
    """Return whether a folder is a checkpoint, even a damaged one."""
    return (folder / MANIFEST).exists() or (folder / "zero").is_dir()


def list_checkpoints(root: Path) -> dict[int, Path]:
    """Return the checkpoint folders in `root` by step, oldest first. Partly written ones are left out."""
    checkpoints = []
    for folder in root.glob("step-*"):
        if match := re.fullmatch(r"step-([0-9]+)", folder.name):
            checkpoints.append((int(match[1]), folder))
    return dict(sorted(checkpoints))


def read_manifest(folder: Path) -> Manifest:
    """Read and validate a checkpoint's manifest.

    Raises:
        DamagedCheckpoint: If it is missing, invalid or does not match its checksum.
        UserError: If it has a newer format than this version reads, or cannot be read for another reason.
    """
    try:
        document = json.loads(_read_file(folder, MANIFEST))
        if document["format"] > FORMAT:
            raise UserError(
                f"The checkpoint {folder} has format {document['format']}, and this version of opsd reads formats "
                f"up to {FORMAT}. Upgrade opsd."
            )
        if "checksum" in document and document["checksum"] != _checksum(document):
            raise DamagedCheckpoint(folder, f"{MANIFEST} has changed")
        return Manifest.model_validate(document)
    except (ValueError, KeyError, TypeError):
        raise DamagedCheckpoint(folder, f"{MANIFEST} is not valid") from None


def read_verified(folder: Path, name: str, expected: Seal) -> bytes:
    """Return a checkpoint file's content, or raise `DamagedCheckpoint` if its size or CRC-32 is not as `expected`."""
    content = _read_file(folder, name)
    if seal(content) == expected:
        return content
    expected_size, _ = expected
    problem = "has changed" if len(content) == expected_size else f"has {len(content)} bytes, not {expected_size}"
    raise DamagedCheckpoint(folder, f"{name} {problem}")


def verify_files(folder: Path, files: Iterable[tuple[str, Seal]]) -> None:
    """Raise `DamagedCheckpoint` unless each of a checkpoint's `files` has the size and CRC-32 given with its name."""
    for name, expected in files:
        read_verified(folder, name, expected)


@contextmanager
def sync_damage(world: World) -> Iterator[None]:
    """Raise on every rank any error that occurs in the block on one of them, as `World.sync_errors` does.

    Unlike there, `DamagedCheckpoint` keeps its type, so that all ranks can catch it and try another checkpoint.
    """
    local_damage = None
    with world.sync_errors():
        try:
            yield
        except DamagedCheckpoint as damage:
            local_damage = (damage.folder, damage.problem)
    for rank_damage in world.all_gather(local_damage):
        if rank_damage:
            raise DamagedCheckpoint(*rank_damage)


def latest_checkpoint(root: Path, world: World) -> tuple[Path, Manifest] | None:
    """Return the newest intact checkpoint in `root` with its manifest, or None if there are no checkpoints.

    Damaged ones are skipped with a warning, and a `UserError` is raised if all are damaged. Every rank must call it,
    and each verifies a share of the files.
    """
    checkpoints = world.run_on_main(lambda: list_checkpoints(root))
    for step, folder in reversed(checkpoints.items()):
        try:
            with sync_damage(world):
                manifest = read_manifest(folder)
                if manifest.step != step:
                    raise DamagedCheckpoint(folder, f"{MANIFEST} is of step {manifest.step}")
                verify_files(folder, world.shard(list(manifest.files.items())))
            return folder, manifest
        except DamagedCheckpoint as damage:
            log.warning(damage)
    if checkpoints:
        raise UserError(
            f"No checkpoint in {root} is whole. Restore one, or delete that folder to train from the start."
        )
    return None


def _checksum(document: dict[str, Any]) -> int:
    """Return the CRC-32 of a manifest's JSON, without its own `checksum` field."""
    return zlib.crc32(json.dumps(document | {"checksum": None}, sort_keys=True).encode())


def _read_file(folder: Path, name: str) -> bytes:
    """Return a checkpoint file's bytes. A missing file raises `DamagedCheckpoint`, and other failures `UserError`."""
    try:
        return (folder / name).read_bytes()
    except FileNotFoundError:
        raise DamagedCheckpoint(folder, f"{name} is missing") from None
    except OSError as error:  # it may be temporary, so the checkpoint does not count as damaged
        raise UserError(f"Cannot read {folder / name}: {error.strerror}.") from None
