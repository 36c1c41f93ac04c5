"""Fetches media by URL, once, into the user's cache."""

import hashlib
import tempfile
from pathlib import Path

import httpx2

from opsd.data.limits import MAX_DOWNLOAD_BYTES
from opsd.errors import UserError, as_user_error
from opsd.file_digests import users_cache

_TIMEOUT_SECONDS = 30


def refuse_url(url: str) -> Path:
    raise UserError(f"{url:.200} is a URL, which is fetched only with data.allow_urls")


def download(url: str) -> Path:
    cache = users_cache() / "media"
    path = cache / hashlib.sha256(url.encode()).hexdigest()
    if path.exists():
        return path
    with as_user_error(f"{url:.200} cannot be fetched", OSError, ValueError, httpx2.HTTPError, httpx2.InvalidURL):
        cache.mkdir(parents=True, exist_ok=True)
        # A folder of its own, since several ranks can want one URL at once.
        with tempfile.TemporaryDirectory(dir=cache) as scratch:
            _save(url, Path(scratch, "partial"))
            Path(scratch, "partial").rename(path)
    return path


def _save(url: str, path: Path) -> None:
    with httpx2.stream("GET", url, timeout=_TIMEOUT_SECONDS, follow_redirects=True) as reply, path.open("wb") as file:
        for block in reply.raise_for_status().iter_bytes():
            if file.tell() + len(block) > MAX_DOWNLOAD_BYTES:
                raise ValueError(f"it is larger than the limit of {MAX_DOWNLOAD_BYTES:,} bytes")
            file.write(block)
