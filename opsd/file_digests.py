"""Hashes files, and remembers each digest for as long as its file keeps its size and its time of change."""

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


def users_cache() -> Path:
    """Return the folder that opsd keeps in the user's cache."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "opsd")


def digest_bytes(path: Path) -> str:
    """Return the SHA-256 of a file."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


class FileDigests:
    """The digests of a set of files that are hashed together at each start, such as a model's or a source's media.

    `scope` names the set. Leaving the context stores the digests that were asked for, and forgets the others.
    """

    def __init__(self, scope: str, digest_file: Callable[[Path], str] = digest_bytes) -> None:
        self._store = users_cache() / "digests" / f"{hashlib.sha256(os.fsencode(scope)).hexdigest()[:32]}.json"
        self._digest_file = digest_file
        self._stored: dict[str, str] = {}  # by a file's stamp
        self._asked: dict[str, str] = {}

    def __enter__(self) -> Self:
        with suppress(OSError, ValueError):  # a lost or damaged store only costs time
            self._stored = json.loads(self._store.read_bytes())
        return self

    def __exit__(self, *_: object) -> None:
        if not self._asked or self._asked == self._stored:
            return
        partial = self._store.with_suffix(f".{uuid4().hex}")  # other jobs may write the same store
        with suppress(OSError):  # and so does a cache that cannot be written
            self._store.parent.mkdir(parents=True, exist_ok=True)
            partial.write_text(json.dumps(self._asked))
            partial.rename(self._store)

    def of(self, path: Path) -> str:
        """Return a file's digest, which is computed only if the file is new or has changed."""
        status = path.stat()
        # Unlike the time of modification, the time of change cannot be set back, as `cp -p` and `rsync` would.
        stamp = f"{status.st_size} {status.st_ctime_ns} {status.st_ino} {path.absolute()}"
        has_settled = time.time_ns() - status.st_ctime_ns > _SETTLING_NANOSECONDS
        digest = self._asked.get(stamp) or self._stored.get(stamp) or self._digest_file(path)
        if has_settled:
            self._asked[stamp] = digest
        return digest
