"""File hashing, with a cache on disk that is valid while a file keeps its size and its change time."""

import hashlib
import json
import os
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Self
from uuid import uuid4

# File systems keep coarse times, so a file this young could change again and keep its time.
_SETTLING_NANOSECONDS = 2 * 10**9


def user_cache_dir() -> Path:
    """Return opsd's folder in the user's cache directory."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "opsd")


def digest_bytes(path: Path) -> str:
    """Return the SHA-256 of a file."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


class FileDigests:
    """A cache on disk for the digests of files that are hashed at every start, such as a model's weights.

    Use it as a context manager. `scope` names the set of files, and each scope has one cache file. On exit, that file
    is rewritten with only the digests that were asked for.
    """

    def __init__(self, scope: str, digest_file: Callable[[Path], str] = digest_bytes) -> None:
        scope_digest = hashlib.sha256(os.fsencode(scope)).hexdigest()[:32]
        self._cache_file = user_cache_dir() / "digests" / f"{scope_digest}.json"
        self._digest_file = digest_file
        self._stored: dict[str, str] = {}  # from a file's stamp (size, change time, inode, path) to its digest
        self._requested: dict[str, str] = {}

    def __enter__(self) -> Self:
        with suppress(OSError, ValueError):  # a lost or damaged cache only costs time
            self._stored = json.loads(self._cache_file.read_bytes())
        return self

    def __exit__(self, *_: object) -> None:
        if not self._requested or self._requested == self._stored:
            return
        partial = self._cache_file.with_suffix(f".{uuid4().hex}")  # other jobs may write the same cache
        with suppress(OSError):  # a cache that cannot be written only costs time
            self._cache_file.parent.mkdir(parents=True, exist_ok=True)
            partial.write_text(json.dumps(self._requested))
            partial.rename(self._cache_file)

    def of(self, path: Path) -> str:
        """Return a file's digest, which is computed only if the file is new or has changed."""
        status = path.stat()
        # Unlike the time of modification, the time of change cannot be set back, as `cp -p` and `rsync` would.
        stamp = f"{status.st_size} {status.st_ctime_ns} {status.st_ino} {path.absolute()}"
        has_settled = time.time_ns() - status.st_ctime_ns > _SETTLING_NANOSECONDS
        digest = self._requested.get(stamp) or self._stored.get(stamp) or self._digest_file(path)
        if has_settled:
            self._requested[stamp] = digest
        return digest
