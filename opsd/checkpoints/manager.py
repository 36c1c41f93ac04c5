"""Writes a run's checkpoints, and deletes those that it no longer needs."""

import shutil
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor

from opsd.atomic_io import discard, flush, partial_path, publish, writing_to
from opsd.checkpoints.manifest import MANIFEST, Manifest, RunIdentity, Seal, folder_name, list_checkpoints, seal
from opsd.config import TrainSettings
from opsd.distributed import Engine, World, universal
from opsd.errors import UserError
from opsd.scores import HeldOutScores

_STATES = (universal.MASTER, *universal.MOMENTS)
_FLUSH_THREADS = 16  # a disk commits waiting flushes together, and there are four files for each weight


@dataclass(frozen=True)
class CheckpointManager:
    """Every rank must make the same calls."""

    root: Path
    settings: TrainSettings
    engine: Engine
    world: World
    teachers: Mapping[str, Callable[[str], Tensor]]  # by role, what gathers a moving teacher's weight of a given name
    files: Mapping[str, bytes]  # further files, which every checkpoint gets a copy of

    def saved(self) -> dict[int, Path]:
        return self.world.run_on_main(lambda: list_checkpoints(self.root))

    def save(self, step: int, rows_drawn: int, identity: RunIdentity, files: Mapping[str, bytes]) -> Path:
        """`files` are the main rank's, and this checkpoint's alone."""
        folder = self.root / folder_name(step)
        partial = partial_path(folder)
        try:
            shares = self.world.all_gather(self._write_share(partial, files))
            seals = {name: each for share in shares for name, each in share.items()}
            manifest = Manifest(step=step, rows_drawn=rows_drawn, run=identity, files=seals)
            self.world.run_on_main(lambda: commit(folder, manifest))
        except UserError as error:
            if self.world.is_main:
                shutil.rmtree(partial, ignore_errors=True)
            raise UserError(f"{error} Earlier checkpoints are whole, and the same command resumes.") from None
        return folder

    def prune(self, scores: HeldOutScores) -> None:
        def delete_old() -> None:
            saved = list_checkpoints(self.root)
            best = scores.best_step(saved) if self.settings.keep_best else None
            with writing_to(self.root):
                for step in list(saved)[: -self.settings.keep_checkpoints]:
                    if step != best:
                        discard(saved[step])

        self.world.run_on_main(delete_old)

    def _write_share(self, folder: Path, files: Mapping[str, bytes]) -> dict[str, Seal]:
        """Works in rounds: the ranks gather as many weights as there are ranks, and each then writes one."""
        names, updates = list(self.engine.weights), self.engine.updates
        with self.world.sync_errors(), writing_to(folder):
            shared = {**universal.optimizer_file(updates), **self.files, **files}
            seals = write_files(folder, shared if self.world.is_main else {})
        for start in range(0, len(names), self.world.size):
            own: dict[str, dict[str, Tensor]] = {}
            for writer, name in enumerate(names[start : start + self.world.size]):
                for key in (*_STATES, *self.teachers):
                    state = self.engine.gathered_state(name, key) if key in _STATES else self.teachers[key](name)
                    if writer == self.world.rank:
                        own.setdefault(name, {})[key] = state.to("cpu", copy=True)  # a view would save its base
            with self.world.sync_errors(), writing_to(folder):
                for name, states in own.items():
                    for role in self.teachers:
                        seals |= write_files(folder, universal.teacher_file(role, name, states.pop(role)))
                    for file in universal.weight_files(name, states, updates):
                        seals |= write_files(folder, file)
        with self.world.sync_errors(), writing_to(folder):
            flush_files(folder, seals)
        return seals


def write_files(folder: Path, files: Mapping[str, bytes]) -> dict[str, Seal]:
    """Write files into a checkpoint's folder, and return their seals."""
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return {name: seal(content) for name, content in files.items()}


def flush_files(folder: Path, names: Iterable[str]) -> None:
    paths = [folder / name for name in names]
    with ThreadPoolExecutor(_FLUSH_THREADS) as pool:
        list(pool.map(flush, {*paths, *(path.parent for path in paths)}))


def commit(folder: Path, manifest: Manifest) -> None:
    """Add the manifest to the files at `partial_path(folder)`, and give them the checkpoint's name."""
    partial = partial_path(folder)
    if unseen := [name for name in manifest.files if not (partial / name).is_file()]:
        raise UserError(f"output_dir: rank 0 cannot see {partial / unseen[0]}. All nodes must share the folder.")
    with writing_to(folder):
        (partial / MANIFEST).write_text(manifest.sealed().model_dump_json(), encoding="utf-8")
        flush(partial / MANIFEST)
        publish(folder)
