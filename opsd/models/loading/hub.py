"""Settles which commit of a hub model is read, with one short request, and says why the hub refuses one."""

import logging
from contextlib import suppress
from pathlib import Path
from typing import Any

import httpx2
from huggingface_hub import get_hf_file_metadata, hf_hub_download, hf_hub_url, is_offline_mode
from huggingface_hub.errors import (
    DisabledRepoError,
    GatedRepoError,
    HfHubHTTPError,
    LocalEntryNotFoundError,
    RemoteEntryNotFoundError,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)

from opsd.errors import UserError, first_line

log = logging.getLogger(__name__)

ADAPTER_CONFIG = "adapter_config.json"

_CONFIGS = ("config.json", ADAPTER_CONFIG)  # a model has the first, or else the second
_PATIENCE_SECONDS = 5


def pin(role: str, name: str, revision: str | None, cache_dir: str | None, local_files_only: bool) -> dict[str, Any]:
    """Return the arguments with which `from_pretrained` reads one commit of the model.

    If the hub is down or denies access, they keep to the cache, so that each file does not try it in turn.
    """
    if local_files_only or is_offline_mode():
        fault = "the hub cannot be asked: offline mode is on"
    else:
        fault = _ask_hub(role, name, revision)
    arguments: dict[str, Any] = {"cache_dir": cache_dir, "local_files_only": bool(fault)}
    commit = _commit_of(name, revision, arguments)
    if commit is None:
        wanted = f"its revision {revision}" if revision else "it"
        raise UserError(f"{wanted} is not in the cache, and {fault or 'the hub did not send its config'}")
    if fault:
        log.info(f"{name} is at commit {commit} in the cache. {fault[0].upper()}{fault[1:]}.")
    else:
        log.info(f"{name} is at commit {commit}.")
    return arguments | {"revision": commit}


def _commit_of(name: str, revision: str | None, arguments: dict[str, Any]) -> str | None:
    for filename in _CONFIGS:
        with suppress(LocalEntryNotFoundError, RemoteEntryNotFoundError):
            return Path(hf_hub_download(name, filename, revision=revision, **arguments)).parent.name
    return None


def _ask_hub(role: str, name: str, revision: str | None) -> str:
    """Return why the hub will not serve the model, or nothing if it will. Refuse what the hub knows not to exist."""
    log.info(f"Asking the hub for {name}.")
    for filename in _CONFIGS:
        try:
            get_hf_file_metadata(hf_hub_url(name, filename, revision=revision), timeout=_PATIENCE_SECONDS)
        except RevisionNotFoundError:
            problem = f"it has no branch, tag or commit named {revision or 'main'}. Check {role}.revision"
            raise UserError(problem) from None
        except RemoteEntryNotFoundError:
            continue
        except HfHubHTTPError as error:
            return _refusal(error)
        except httpx2.TransportError as error:
            return f"the hub cannot be asked: {first_line(error)}"
        return ""
    raise UserError(f"it has no config.json and no {ADAPTER_CONFIG}, so it is neither a whole model nor an adapter")


def _refusal(error: HfHubHTTPError) -> str:
    """Put the cause of a bare 401, 403 or 404 into words, with what to do about it."""
    if isinstance(error, GatedRepoError):
        return "the model is gated. Ask for access on its page on the hub, and log in with `hf auth login`"
    if isinstance(error, RepositoryNotFoundError):  # the hub gives a stranger the same answer for a private one
        return (
            "no folder and no model on the hub has that name. Check the spelling. "
            "If the model is private, log in with `hf auth login`"
        )
    if isinstance(error, DisabledRepoError):
        return "the hub has disabled the model"
    if error.response.status_code == 401:
        return "the hub does not accept your token. Renew it with `hf auth login`, or in HF_TOKEN if that is set"
    if error.response.status_code == 403:
        return "the hub forbids access to the model. Log in with `hf auth login` and a token that may read it"
    return f"the hub cannot be asked: {first_line(error)}"
