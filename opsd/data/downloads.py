"""Downloading of the images and videos that rows give by URL, into the user's cache."""

import hashlib
import tempfile
from pathlib import Path

import httpx2

from opsd.data.limits import MAX_DOWNLOAD_BYTES
from opsd.errors import UserError, as_user_error
from opsd.file_digests import user_cache_dir

_TIMEOUT_SECONDS = 30


def refuse_url(url: str) -> Path:
    """Raise a `UserError` for a media URL. This takes the place of `download` when `data.allow_urls` is off."""
    raise UserError(f"{url:.200} is a URL, which is fetched only with data.allow_urls")


def download(url: str) -> Path:
    """Return the path of a URL's content in the user's cache, downloading it first if it is not there yet."""
    cache = user_cache_dir() / "media"
    path = cache / hashlib.sha256(url.encode()).hexdigest()
    if path.exists():
        return path
    with as_user_error(f"{url:.200} cannot be fetched", OSError, ValueError, httpx2.HTTPError, httpx2.InvalidURL):
        cache.mkdir(parents=True, exist_ok=True)
        # Download into a private folder and then rename, since several ranks can want the same URL at once.
        with tempfile.TemporaryDirectory(dir=cache) as scratch:
            partial_file = Path(scratch, "partial")
            _stream_to_file(url, partial_file)
            partial_file.rename(path)
    return path


def _stream_to_file(url: str, path: Path) -> None:
    """Write the content at `url` to `path`, and raise a `ValueError` as soon as it exceeds the size limit."""
    with (
        httpx2.stream("GET", url, timeout=_TIMEOUT_SECONDS, follow_redirects=True) as response,
        path.open("wb") as file,
    ):
        for block in response.raise_for_status().iter_bytes():
            if file.tell() + len(block) > MAX_DOWNLOAD_BYTES:
                raise ValueError(f"it is larger than the limit of {MAX_DOWNLOAD_BYTES:,} bytes")
            file.write(block)
