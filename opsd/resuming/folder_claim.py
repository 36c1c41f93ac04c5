"""Locking of the run folder for one job, and removal of what start-up added if that job never starts."""

import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from opsd.atomic_io import PARTIAL, explaining_write_errors, lock_file
from opsd.config import Config
from opsd.distributed import World
from opsd.errors import UserError

CHARTS_FOLDER = "charts"
STAGING_FOLDER = f"fork{PARTIAL}"  # a fork's copy of its parent, until the fork starts
_LOCK_FILE = ".lock"


@contextmanager
def claim_output_dir(config: Config, world: World) -> Iterator[ExitStack]:
    """Lock the run folder for the block, creating it if need be. Every rank must enter it.

    It yields a stack that, on exit, removes all that start-up has added to the folder. A job that is sure to start
    cancels that with `pop_all`.
    """
    folder = Path(config.output_dir)
    with ExitStack() as locks, ExitStack() as undo:
        world.run_on_main(lambda: _claim(folder, locks, undo))
        with world.sync_errors():
            if not (folder / _LOCK_FILE).exists():
                raise UserError(f"output_dir: rank {world.rank} cannot see {folder}. All nodes must share it.")
        yield undo


def _claim(folder: Path, locks: ExitStack, undo: ExitStack) -> None:
    """Lock `folder` until `locks` is closed, and add to `undo` the removal of whatever start-up may create there."""
    lock = folder / _LOCK_FILE
    with explaining_write_errors(folder):
        for new_folder in [*reversed(folder.parents), folder]:
            if not new_folder.exists():
                undo.callback(_remove_if_empty, new_folder)
        had_lock = lock.exists()
    locks.enter_context(lock_file(lock))
    if not had_lock:
        undo.callback(lock.unlink, missing_ok=True)
    if not (folder / CHARTS_FOLDER).exists():
        undo.callback(shutil.rmtree, folder / CHARTS_FOLDER, ignore_errors=True)
    undo.callback(shutil.rmtree, folder / STAGING_FOLDER, ignore_errors=True)


def _remove_if_empty(folder: Path) -> None:
    """Delete a folder if it is empty, and otherwise leave it."""
    with suppress(OSError):  # another job may have put its own folder there since
        folder.rmdir()
