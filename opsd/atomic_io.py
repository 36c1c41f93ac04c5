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

PARTIAL = ".partial"  # ends the name of anything that is not whole


@contextmanager
def writing_to(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(f"output_dir: cannot write to {folder}: {error.strerror or error}.") from None


def partial_path(path: Path) -> Path:
    return path.with_name(path.name + PARTIAL)


def flush(path: Path) -> None:
    """Waits until a file's bytes, or a folder's names, are on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError:
        if not path.is_dir():  # some network file systems cannot flush a folder
            raise
    finally:
        os.close(descriptor)


def publish(path: Path) -> None:
    """Gives the flushed file or folder at `partial_path(path)` its real name."""
    flush(partial_path(path))
    partial_path(path).rename(path)
    flush(path.parent)


def replace_text(path: Path, text: str) -> None:
    partial_path(path).write_text(text, encoding="utf-8", errors="backslashreplace")
    publish(path)


def discard(folder: Path) -> None:
    """Renames first, so that no half-deleted folder keeps its name."""
    shutil.rmtree(folder.rename(partial_path(folder)))


@contextmanager
def exclusive_use(lock: Path) -> Iterator[None]:
    """The kernel holds the lock, and drops it when the process ends in any way. The file itself means nothing."""
    with writing_to(lock.parent):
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
