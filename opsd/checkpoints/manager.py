"""The writing of a run's checkpoints, and the deletion of those that it no longer needs."""

import shutil
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor

from opsd.atomic_io import discard, explaining_write_errors, flush, partial_path, publish
from opsd.checkpoints.manifest import MANIFEST, Manifest, RunIdentity, Seal, folder_name, list_checkpoints, seal
from opsd.config import TrainSettings
from opsd.distributed import Engine, World, universal
from opsd.errors import UserError
from opsd.scores import HeldOutScores

_STATES = (universal.MASTER, *universal.MOMENTS)
_FLUSH_THREADS = 16  # a disk commits waiting flushes together, and there are four files for each weight


@dataclass(frozen=True)
class CheckpointManager:
    """The writer of a run's checkpoints. Every rank must make the same calls, and each writes a share of the files."""

    root: Path
    settings: TrainSettings
    engine: Engine
    world: World
    teachers: Mapping[str, Callable[[str], Tensor]]  # by role, a function that gathers an EMA teacher's named weight
    files: Mapping[str, bytes]  # further files, which every checkpoint gets a copy of

    def saved(self) -> dict[int, Path]:
        """Return the existing checkpoints' folders by step, oldest first, as the main rank sees them."""
        return self.world.run_on_main(lambda: list_checkpoints(self.root))

    def save(self, step: int, rows_drawn: int, identity: RunIdentity, files: Mapping[str, bytes]) -> Path:
        """Write the checkpoint of `step`, and return its folder, which appears only once it is complete.

        Args:
            step: The last completed step.
            rows_drawn: The number of rows that training has drawn so far, which is its place in the data.
            identity: The record of the run's settings and inputs.
            files: Further files for this checkpoint alone, by name. Only the main rank's are written.
        """
        folder = self.root / folder_name(step)
        partial = partial_path(folder)
        try:
            local_seals = self._write_share(partial, files)
            seals: dict[str, Seal] = {}
            for rank_seals in self.world.all_gather(local_seals):
                seals |= rank_seals
            manifest = Manifest(step=step, rows_drawn=rows_drawn, run=identity, files=seals)
            self.world.run_on_main(lambda: commit(folder, manifest))
        except UserError as error:
            if self.world.is_main:
                shutil.rmtree(partial, ignore_errors=True)
            raise UserError(f"{error} Earlier checkpoints are whole, and the same command resumes.") from None
        return folder

    def prune(self, scores: HeldOutScores) -> None:
        """Delete all but the newest `train.keep_checkpoints`. Under `train.keep_best`, the best one stays too."""

        def delete_old() -> None:
            checkpoints = list_checkpoints(self.root)
            best_step = scores.best_step(checkpoints) if self.settings.keep_best else None
            old_steps = list(checkpoints)[: -self.settings.keep_checkpoints]
            with explaining_write_errors(self.root):
                for step in old_steps:
                    if step != best_step:
                        discard(checkpoints[step])

        self.world.run_on_main(delete_old)

    def _write_share(self, folder: Path, files: Mapping[str, bytes]) -> dict[str, Seal]:
        """Write and flush this rank's share of a checkpoint's files, and return the size and CRC-32 of each.

        It works in rounds, to bound host memory: the ranks gather as many weights as there are ranks, and each rank
        then writes one of them.
        """
        names = list(self.engine.weights)
        updates = self.engine.updates
        with self.world.sync_errors(), explaining_write_errors(folder):
            main_rank_files = {**universal.optimizer_file(updates), **self.files, **files}
            seals = write_files(folder, main_rank_files if self.world.is_main else {})

        for start in range(0, len(names), self.world.size):
            # By the weight's name, and then by the optimizer's state or the teacher's role.
            states_to_write: dict[str, dict[str, Tensor]] = {}
            for writer_rank, name in enumerate(names[start : start + self.world.size]):
                for key in (*_STATES, *self.teachers):
                    state = self.engine.gathered_state(name, key) if key in _STATES else self.teachers[key](name)
                    if writer_rank == self.world.rank:
                        # It is copied, since saving a view would save all of its base.
                        states_to_write.setdefault(name, {})[key] = state.to("cpu", copy=True)
            with self.world.sync_errors(), explaining_write_errors(folder):
                for name, states in states_to_write.items():
                    for role in self.teachers:
                        seals |= write_files(folder, universal.teacher_file(role, name, states.pop(role)))
                    for file in universal.weight_files(name, states, updates):
                        seals |= write_files(folder, file)

        with self.world.sync_errors(), explaining_write_errors(folder):
            flush_files(folder, seals)
        return seals


def write_files(folder: Path, files: Mapping[str, bytes]) -> dict[str, Seal]:
    """Write files into a checkpoint's folder, and return each one's seal: its size and CRC-32."""
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return {name: seal(content) for name, content in files.items()}


def flush_files(folder: Path, names: Iterable[str]) -> None:
    """Flush the named files in `folder` to disk, in parallel, along with the folders that contain them."""
    paths = {folder / name for name in names}
    parents = {path.parent for path in paths}
    with ThreadPoolExecutor(_FLUSH_THREADS) as pool:
        list(pool.map(flush, paths | parents))  # consuming the results raises any error


def commit(folder: Path, manifest: Manifest) -> None:
    """Add the manifest to the files at `partial_path(folder)`, and rename that to `folder`.

    Only the main rank calls it. It raises a `UserError` if it cannot see a file that another rank has written.
    """
    partial = partial_path(folder)
    for name in manifest.files:
        if not (partial / name).is_file():
            raise UserError(f"output_dir: rank 0 cannot see {partial / name}. All nodes must share the folder.")
    with explaining_write_errors(folder):
        (partial / MANIFEST).write_text(manifest.sealed().model_dump_json(), encoding="utf-8")
        flush(partial / MANIFEST)
        publish(folder)
