"""checkpoint.json: which run and step a checkpoint belongs to, and how to tell that it is whole."""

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


class Damaged(UserError):
    """A checkpoint that is not as it was written."""

    def __init__(self, folder: Path, problem: str) -> None:
        super().__init__(f"The checkpoint {folder} is damaged: {problem}.")
        self.folder = folder
        self.problem = problem


class RunIdentity(BaseModel, frozen=True, extra="forbid"):
    """What a job's results were made from."""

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
        """Version 0.1.0 took weights from the main branch, whatever the processor's revision."""
        return self.revisions.get("student", None if Path(self.base_model).is_absolute() else "main")


class Manifest(BaseModel, frozen=True, extra="forbid"):
    format: int = FORMAT
    step: int
    rows_drawn: int
    run: RunIdentity
    files: dict[str, Seal]
    checksum: int | None = None  # of the other fields. Version 0.1.0 wrote none.

    def sealed(self) -> "Manifest":
        return self.model_copy(update={"checksum": _checksum(json.loads(self.model_dump_json()))})


def seal(content: bytes) -> Seal:
    return len(content), zlib.crc32(content)


def folder_name(step: int) -> str:
    return f"step-{step:06d}"


def is_checkpoint(folder: Path) -> bool:
    """Return whether a folder is a checkpoint, even a damaged one."""
    return (folder / MANIFEST).exists() or (folder / "zero").is_dir()


def list_checkpoints(root: Path) -> dict[int, Path]:
    """By step, oldest first."""
    named = ((re.fullmatch(r"step-([0-9]+)", folder.name), folder) for folder in root.glob("step-*"))
    return dict(sorted((int(match[1]), folder) for match, folder in named if match))


def read_manifest(folder: Path) -> Manifest:
    try:
        document = json.loads(_read(folder, MANIFEST))
        if document["format"] > FORMAT:
            raise UserError(
                f"The checkpoint {folder} has format {document['format']}, and this version of opsd reads formats "
                f"up to {FORMAT}. Upgrade opsd."
            )
        if "checksum" in document and document["checksum"] != _checksum(document):
            raise Damaged(folder, f"{MANIFEST} has changed")
        return Manifest.model_validate(document)
    except (ValueError, KeyError, TypeError):
        raise Damaged(folder, f"{MANIFEST} is not valid") from None


def read_verified(folder: Path, name: str, expected: Seal) -> bytes:
    """Return the content of a checkpoint's file, if it is as it was written."""
    content = _read(folder, name)
    found = seal(content)
    if found != expected:
        problem = "has changed" if found[0] == expected[0] else f"has {found[0]} bytes, not {expected[0]}"
        raise Damaged(folder, f"{name} {problem}")
    return content


def verify_files(folder: Path, files: Iterable[tuple[str, Seal]]) -> None:
    for name, expected in files:
        read_verified(folder, name, expected)


@contextmanager
def shared_damage(world: World) -> Iterator[None]:
    """Like `World.sync_errors`, but damage that any rank finds is still `Damaged` when all ranks raise it."""
    found = None
    with world.sync_errors():
        try:
            yield
        except Damaged as damage:
            found = (damage.folder, damage.problem)
    if first := next(filter(None, world.all_gather(found)), None):
        raise Damaged(*first)


def latest_checkpoint(root: Path, world: World) -> tuple[Path, Manifest] | None:
    """Damaged ones are passed over, with a warning. Each rank verifies a share of the files."""
    saved = world.run_on_main(lambda: list_checkpoints(root))
    for step, folder in reversed(saved.items()):
        try:
            with shared_damage(world):
                manifest = read_manifest(folder)
                if manifest.step != step:
                    raise Damaged(folder, f"{MANIFEST} is of step {manifest.step}")
                verify_files(folder, world.shard(list(manifest.files.items())))
            return folder, manifest
        except Damaged as damage:
            log.warning(damage)
    if saved:
        raise UserError(
            f"No checkpoint in {root} is whole. Restore one, or delete that folder to train from the start."
        )
    return None


def _checksum(document: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(document | {"checksum": None}, sort_keys=True).encode())


def _read(folder: Path, name: str) -> bytes:
    try:
        return (folder / name).read_bytes()
    except FileNotFoundError:
        raise Damaged(folder, f"{name} is missing") from None
    except OSError as error:  # it may be temporary, so the checkpoint does not count as damaged
        raise UserError(f"Cannot read {folder / name}: {error.strerror}.") from None
