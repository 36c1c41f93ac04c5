"""Fetches media by URL, once, into the user's cache."""

import hashlib
import os
import tempfile
import urllib.request
from http.client import HTTPException
from pathlib import Path

from opsd.data.limits import MAX_DOWNLOAD_BYTES
from opsd.errors import UserError, first_line

_TIMEOUT_SECONDS = 30


def refuse_url(url: str) -> Path:
    raise UserError(f"{url:.200} is a URL, which is fetched only with data.allow_urls")


def download(url: str) -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "opsd", "media")
    path = cache / hashlib.sha256(url.encode()).hexdigest()
    if path.exists():
        return path
    try:
        cache.mkdir(parents=True, exist_ok=True)
        # A folder of its own, since several ranks can want one URL at once.
        with tempfile.TemporaryDirectory(dir=cache) as scratch:
            _save(url, Path(scratch, "partial"))
            Path(scratch, "partial").rename(path)
    except (OSError, ValueError, HTTPException) as error:
        raise UserError(f"{url:.200} cannot be fetched: {first_line(error)}") from None
    return path


def _save(url: str, path: Path) -> None:
    with urllib.request.urlopen(url, timeout=_TIMEOUT_SECONDS) as response, path.open("wb") as file:
        promised = int(response.headers.get("Content-Length") or 0)
        while max(promised, file.tell()) <= MAX_DOWNLOAD_BYTES and (block := response.read(1 << 20)):
            file.write(block)
        if max(promised, file.tell()) > MAX_DOWNLOAD_BYTES:
            raise ValueError(f"it is larger than the limit of {MAX_DOWNLOAD_BYTES:,} bytes")
        if file.tell() < promised:
            raise ValueError(f"the server sent {file.tell()} of {promised} bytes")
