"""Compressed files, which are unpacked into the temporary folder and read from there."""

import bz2
import gzip
import lzma
import tempfile
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from opsd.data.readers.spool import copying
from opsd.errors import as_user_error

_BLOCK = 1 << 20


def _open_zstd(path: Path) -> Any:
    import pyarrow  # slow to import

    return pyarrow.input_stream(path, compression="zstd")


def _open_zip(path: Path) -> Any:
    with zipfile.ZipFile(path) as archive:
        names = [each.filename for each in archive.infolist() if not each.is_dir() and "__MACOSX" not in each.filename]
        if len(names) != 1:
            raise ValueError(f"it holds {len(names)} files; unpack it, and give the folder")
        return archive.open(names[0])


_OPENERS: dict[str, Callable[[Path], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": _open_zstd,
    ".zip": _open_zip,
}


@contextmanager
def unpacked(path: Path) -> Iterator[Path]:
    """`path` itself, if its name is not a compressed file's."""
    if (opener := _OPENERS.get(path.suffix.lower())) is None:
        yield path
        return
    with copying(path):
        folder = tempfile.TemporaryDirectory()
    with folder:
        copy = Path(folder.name, path.stem)
        with copying(path), copy.open("wb") as file:
            file.writelines(_blocks(path, opener))
        yield copy


def _blocks(path: Path, opener: Callable[[Path], Any]) -> Iterator[bytes]:
    with as_user_error(f"{path} cannot be unpacked"), opener(path) as file:
        yield from iter(lambda: file.read(_BLOCK), b"")
