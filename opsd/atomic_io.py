"""File operations that a kill or a power cut cannot leave half done."""

import fcntl
import logging
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from opsd.errors import UserError

log = logging.getLogger(__name__)

PARTIAL = ".partial"  # the suffix of a file or folder that is still being written or deleted


@contextmanager
def explaining_write_errors(folder: Path) -> Iterator[None]:
    """Turn an `OSError` inside the block into a `UserError` which says that `folder` cannot be written."""
    try:
        yield
    except OSError as error:
        raise UserError(f"output_dir: cannot write to {folder}: {error.strerror or error}.") from None


def partial_path(path: Path) -> Path:
    """Return the temporary name under which `path` is written, until `publish` renames it."""
    return path.with_name(path.name + PARTIAL)


def flush(path: Path) -> None:
    """Wait until a file's bytes, or a folder's entries, are on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError:
        if not path.is_dir():  # some network file systems cannot flush a folder
            raise
    finally:
        os.close(descriptor)


def publish(path: Path) -> None:
    """Atomically rename the finished file or folder at `partial_path(path)` to `path`, and flush the rename.

    The files inside a folder must have been flushed already.
    """
    flush(partial_path(path))
    partial_path(path).rename(path)
    flush(path.parent)


def replace_text(path: Path, text: str) -> None:
    """Write a text file atomically, so that a reader sees either the old content or all of the new."""
    partial_path(path).write_text(text, encoding="utf-8", errors="backslashreplace")
    publish(path)


def discard(folder: Path) -> None:
    """Delete a folder. It is renamed first, so that a kill cannot leave it half deleted under its real name."""
    renamed = folder.rename(partial_path(folder))
    shutil.rmtree(renamed)


@contextmanager
def lock_file(lock: Path) -> Iterator[None]:
    """Lock the file `lock` for the block, or raise a `UserError` if another job has it locked.

    The kernel releases the lock however the process ends, so the file's existence means nothing. A file system that
    cannot lock gets a warning.
    """
    with explaining_write_errors(lock.parent):
        lock.parent.mkdir(parents=True, exist_ok=True)
        file = lock.open("a")
    with file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if not (lock.exists() and os.path.samestat(os.fstat(file.fileno()), lock.stat())):
                raise BlockingIOError  # another job has just deleted this file, so its lock keeps nobody out
        except BlockingIOError:
            raise UserError(
                f"output_dir {lock.parent} is in use by another job. Stop that job, or choose another --output_dir."
            ) from None
        except OSError as error:
            log.warning(f"{lock.parent} cannot be locked ({error.strerror}). Make sure that no other job writes to it.")
        yield
