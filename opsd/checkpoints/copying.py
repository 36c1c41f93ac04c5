"""Copies one run's checkpoint to be the first of another run."""

import io
from collections.abc import Iterator, Mapping
from pathlib import Path
from urllib.parse import unquote

import torch

from opsd.atomic_io import partial_path, writing_to
from opsd.checkpoints.manager import commit, flush_files, write_files
from opsd.checkpoints.manifest import Manifest, Seal, folder_name, read_manifest, read_verified, shared_damage
from opsd.distributed import World, universal

_WEIGHTS_FOLDER = "zero"


def read_shared_manifest(folder: Path, world: World) -> Manifest:
    """Read a manifest on every rank. If any finds it damaged or gone, all raise `Damaged`."""
    with shared_damage(world):
        return read_manifest(folder)


def saved_teachers(manifest: Manifest) -> set[str]:
    """Return the roles of the teachers whose weights a checkpoint holds."""
    folders = {name.partition("/")[0] for name in manifest.files if "/" in name}
    return {unquote(folder) for folder in folders - {_WEIGHTS_FOLDER}}


def copy_checkpoint(
    source: Path, manifest: Manifest, target: Path, teachers: Mapping[str, str | None], world: World
) -> Manifest:
    """Copy a checkpoint's files, and return the manifest of the copy, which is not written yet.

    `teachers` maps each teacher of the copy to the one whose weights it takes, or to None for the student's. Each rank
    copies a share of the files, and verifies them as it reads them.
    """
    seals: dict[str, Seal] = {}
    with shared_damage(world), writing_to(target):
        for name, expected in world.shard(list(manifest.files.items())):
            for file in _copies_of(name, read_verified(source, name, expected), teachers):
                seals |= write_files(target, file)
        flush_files(target, seals)
    files = {name: seal for share in world.all_gather(seals) for name, seal in share.items()}
    return manifest.model_copy(update={"files": files})


def publish_copy(copy: Path, manifest: Manifest, files: Mapping[str, bytes], root: Path) -> tuple[Path, Manifest]:
    """Add `files` to a copy, and make it a checkpoint in `root`. Only the main rank calls this."""
    folder = root / folder_name(manifest.step)
    with writing_to(root):
        seals = write_files(copy, files)
        flush_files(copy, seals)
        root.mkdir(exist_ok=True)
        copy.rename(partial_path(folder))
    manifest = manifest.model_copy(update={"files": manifest.files | seals})
    commit(folder, manifest)
    return folder, manifest


def _copies_of(name: str, content: bytes, teachers: Mapping[str, str | None]) -> Iterator[dict[str, bytes]]:
    """Yield what one file becomes in the copy: itself, the weight of any number of teachers, or both."""
    folder, _, inner_name = name.partition("/")
    is_teachers = bool(inner_name) and folder != _WEIGHTS_FOLDER
    if not is_teachers:
        yield {name: content}
    master_suffix = f"/{universal.MASTER}.pt"
    for role, source_role in teachers.items():
        if is_teachers and source_role == unquote(folder):
            weight = torch.load(io.BytesIO(content), weights_only=True)
            yield universal.teacher_file(role, inner_name.removesuffix(".pt"), weight)
        elif source_role is None and inner_name.endswith(master_suffix):
            weight = torch.load(io.BytesIO(content), weights_only=True)["param"]
            yield universal.teacher_file(role, inner_name.removesuffix(master_suffix), weight)
