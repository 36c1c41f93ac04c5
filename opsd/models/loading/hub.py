"""Pinning a hub model to one commit with one short request, and explaining why the hub denies access to a model."""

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

_CONFIG_FILES = ("config.json", ADAPTER_CONFIG)  # a base model has the first, and an adapter the second
_TIMEOUT_SECONDS = 5


def pin_revision(
    role: str, name: str, revision: str | None, cache_dir: str | None, local_files_only: bool
) -> dict[str, Any]:
    """Resolve a hub model's `revision` to a commit, and return the `from_pretrained` arguments that load that commit.

    If the hub is down or denies access, the arguments restrict loading to the cache, so that the request is not
    repeated for each file.

    Raises:
        UserError: If the model is available neither from the hub nor from the cache.
    """
    if local_files_only or is_offline_mode():
        problem = "the hub cannot be asked: offline mode is on"
    else:
        problem = _probe_hub(role, name, revision)

    arguments: dict[str, Any] = {"cache_dir": cache_dir, "local_files_only": bool(problem)}
    commit = _resolve_commit(name, revision, arguments)
    if commit is None:
        subject = f"its revision {revision}" if revision else "it"
        reason = problem or "the hub did not send its config"
        raise UserError(f"{subject} is not in the cache, and {reason}")

    if problem:
        sentence = problem[0].upper() + problem[1:]
        log.info(f"{name} is at commit {commit} in the cache. {sentence}.")
    else:
        log.info(f"{name} is at commit {commit}.")
    return arguments | {"revision": commit}


def _resolve_commit(name: str, revision: str | None, arguments: dict[str, Any]) -> str | None:
    """Fetch a model's config from the hub or the cache, and return its commit, or `None` if there is no config."""
    for filename in _CONFIG_FILES:
        with suppress(LocalEntryNotFoundError, RemoteEntryNotFoundError):
            path = Path(hf_hub_download(name, filename, revision=revision, **arguments))
            return path.parent.name  # the cache names each snapshot's folder after its commit
    return None


def _probe_hub(role: str, name: str, revision: str | None) -> str:
    """Return why the model cannot be downloaded from the hub, or an empty string if it can.

    Raises:
        UserError: If the hub reports that the revision does not exist, or that the repository has no config.
    """
    log.info(f"Asking the hub for {name}.")
    for filename in _CONFIG_FILES:
        try:
            get_hf_file_metadata(hf_hub_url(name, filename, revision=revision), timeout=_TIMEOUT_SECONDS)
        except RevisionNotFoundError:
            revision_name = revision or "main"
            raise UserError(f"it has no branch, tag or commit named {revision_name}. Check {role}.revision") from None
        except RemoteEntryNotFoundError:
            continue
        except HfHubHTTPError as error:
            return _explain_http_error(error)
        except httpx2.TransportError as error:
            return f"the hub cannot be asked: {first_line(error)}"
        return ""
    raise UserError(f"it has no config.json and no {ADAPTER_CONFIG}, so it is neither a whole model nor an adapter")


def _explain_http_error(error: HfHubHTTPError) -> str:
    """Describe the cause of an HTTP error from the hub, such as a 401, 403 or 404, and what the user can do."""
    if isinstance(error, GatedRepoError):
        return "the model is gated. Ask for access on its page on the hub, and log in with `hf auth login`"
    if isinstance(error, RepositoryNotFoundError):  # the hub also answers this for a private model, without a login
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
