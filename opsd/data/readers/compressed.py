"""Compressed data files, which are unpacked into a temporary folder and read from there."""

import bz2
import gzip
import lzma
import tempfile
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from opsd.data.readers.spool import explain_copy_errors
from opsd.errors import as_user_error

_BLOCK_BYTES = 1 << 20


def _open_zstd(path: Path) -> Any:
    """Open a Zstandard file as a stream of its decompressed bytes."""
    import pyarrow  # slow to import

    return pyarrow.input_stream(path, compression="zstd")


def _open_zip(path: Path) -> Any:
    """Open the only file in a ZIP archive, ignoring macOS's metadata. Raise a `ValueError` unless there is just one."""
    with zipfile.ZipFile(path) as archive:
        files = [member.filename for member in archive.infolist() if not member.is_dir()]
        names = [name for name in files if "__MACOSX" not in name]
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
    """Yield the path of a temporary, decompressed copy of `path`, or `path` itself if it is not compressed.

    The suffix decides. The copy is deleted when the block ends.
    """
    opener = _OPENERS.get(path.suffix.lower())
    if opener is None:
        yield path
        return

    with explain_copy_errors(path):
        folder = tempfile.TemporaryDirectory()
    with folder:
        copy = Path(folder.name, path.stem)
        with explain_copy_errors(path), copy.open("wb") as file:
            file.writelines(_decompressed_blocks(path, opener))
        yield copy


def _decompressed_blocks(path: Path, opener: Callable[[Path], Any]) -> Iterator[bytes]:
    """Yield the decompressed bytes of `path` in blocks, and raise a `UserError` if it cannot be unpacked."""
    with as_user_error(f"{path} cannot be unpacked"), opener(path) as file:
        while block := file.read(_BLOCK_BYTES):
            yield block
