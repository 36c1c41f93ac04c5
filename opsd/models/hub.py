"""Settles which commit of a hub model is read, with one short request."""

import logging
from pathlib import Path
from typing import Any

import httpx2
from huggingface_hub import get_hf_file_metadata, hf_hub_download, hf_hub_url, is_offline_mode
from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError

from opsd.errors import UserError, first_line

log = logging.getLogger(__name__)

_PATIENCE_SECONDS = 5


def pin(name: str, revision: str | None, cache_dir: str | None, local_files_only: bool) -> dict[str, Any]:
    """Arguments for `from_pretrained`. If the hub is down, they keep each file from retrying it in turn."""
    fault = "offline mode is on" if local_files_only or is_offline_mode() else _hub_fault(name, revision)
    arguments: dict[str, Any] = {"cache_dir": cache_dir, "local_files_only": fault is not None}
    try:
        commit = Path(hf_hub_download(name, "config.json", revision=revision, **arguments)).parent.name
    except LocalEntryNotFoundError:
        raise UserError(f"it is not in the cache, and the hub cannot be asked: {fault}") from None
    log.info(f"{name} is at commit {commit}" + (f" in the cache. The hub cannot be asked: {fault}." if fault else "."))
    return arguments | {"revision": commit}


def _hub_fault(name: str, revision: str | None) -> str | None:
    log.info(f"Asking the hub for {name}.")
    try:
        get_hf_file_metadata(hf_hub_url(name, "config.json", revision=revision), timeout=_PATIENCE_SECONDS)
    except httpx2.TransportError as error:
        return first_line(error)
    except HfHubHTTPError as error:  # the download says better why a model is refused
        return first_line(error) if error.response.status_code >= 500 or error.response.status_code == 429 else None
    return None
