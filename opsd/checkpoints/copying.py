"""Copying of one run's checkpoint to be the first checkpoint of another run, its fork."""

import io
from collections.abc import Iterator, Mapping
from pathlib import Path
from urllib.parse import unquote

import torch

from opsd.atomic_io import explaining_write_errors, partial_path
from opsd.checkpoints.manager import commit, flush_files, write_files
from opsd.checkpoints.manifest import Manifest, Seal, folder_name, read_manifest, read_verified, sync_damage
from opsd.distributed import World, universal

_WEIGHTS_FOLDER = "zero"


def read_manifest_on_all_ranks(folder: Path, world: World) -> Manifest:
    """Read a manifest on every rank. If any finds it damaged or gone, all raise `DamagedCheckpoint`."""
    with sync_damage(world):
        return read_manifest(folder)


def saved_teachers(manifest: Manifest) -> set[str]:
    """Return the roles of the teachers whose weights a checkpoint holds."""
    folders = {name.partition("/")[0] for name in manifest.files if "/" in name}
    return {unquote(folder) for folder in folders - {_WEIGHTS_FOLDER}}


def copy_checkpoint(
    source: Path, manifest: Manifest, target: Path, teachers: Mapping[str, str | None], world: World
) -> Manifest:
    """Copy a checkpoint's files to `target`, and return the copy's manifest, which is not written yet.

    Every rank must call it. Each copies a share of the files, and verifies them as it reads them. `teachers` maps each
    teacher that the copy keeps to the role whose saved weights it starts from, or to None for the student's.
    """
    seals: dict[str, Seal] = {}
    with sync_damage(world), explaining_write_errors(target):
        for name, expected in world.shard(list(manifest.files.items())):
            content = read_verified(source, name, expected)
            for file in _copies_of(name, content, teachers):
                seals |= write_files(target, file)
        flush_files(target, seals)
    files: dict[str, Seal] = {}
    for rank_seals in world.all_gather(seals):
        files |= rank_seals
    return manifest.model_copy(update={"files": files})


def publish_copy(copy: Path, manifest: Manifest, files: Mapping[str, bytes], root: Path) -> tuple[Path, Manifest]:
    """Add `files` to a copied checkpoint, move it into `root`, and return its folder and its manifest there.

    Only the main rank calls it.
    """
    folder = root / folder_name(manifest.step)
    with explaining_write_errors(root):
        seals = write_files(copy, files)
        flush_files(copy, seals)
        root.mkdir(exist_ok=True)
        copy.rename(partial_path(folder))
    manifest = manifest.model_copy(update={"files": manifest.files | seals})
    commit(folder, manifest)
    return folder, manifest


def _copies_of(name: str, content: bytes, teachers: Mapping[str, str | None]) -> Iterator[dict[str, bytes]]:
    """Yield the files, each as `{name: content}`, that one file of a checkpoint becomes in a fork's copy.

    A file that is no teacher's is copied as it is. A teacher's weight goes to each role that `teachers` maps to that
    teacher, and a master weight of the student also goes to each role that it maps to None.
    """
    folder, _, inner_name = name.partition("/")
    is_teacher_file = bool(inner_name) and folder != _WEIGHTS_FOLDER
    if not is_teacher_file:
        yield {name: content}
    master_suffix = f"/{universal.MASTER}.pt"
    for role, source_role in teachers.items():
        if is_teacher_file and source_role == unquote(folder):
            weight = torch.load(io.BytesIO(content), weights_only=True)
            yield universal.teacher_file(role, inner_name.removesuffix(".pt"), weight)
        elif source_role is None and inner_name.endswith(master_suffix):
            weight = torch.load(io.BytesIO(content), weights_only=True)["param"]
            yield universal.teacher_file(role, inner_name.removesuffix(master_suffix), weight)
