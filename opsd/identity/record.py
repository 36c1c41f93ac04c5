"""The run folder's identity.json, which says what its held-out scores and its final/ were made from."""

from pathlib import Path

from opsd.atomic_io import explaining_write_errors, replace_text
from opsd.checkpoints import DamagedCheckpoint, RunIdentity, list_checkpoints, read_manifest
from opsd.config import without_credentials
from opsd.errors import as_user_error

IDENTITY_FILE = "identity.json"


def write_identity(run_folder: Path, identity: RunIdentity) -> None:
    """Write the running job's identity to identity.json, without the credentials in its settings.

    Only checkpoints and config.yaml need those.
    """
    identity = identity.model_copy(update={"settings": without_credentials(identity.settings)})
    with explaining_write_errors(run_folder):
        replace_text(run_folder / IDENTITY_FILE, identity.model_dump_json(indent=2))


def read_identity(run_folder: Path) -> RunIdentity | None:
    """Return the identity of a run's last job, or None if the folder has no record of it.

    Without identity.json, as before version 0.3.0, it comes from the newest checkpoint with an intact manifest.
    """
    path = run_folder / IDENTITY_FILE
    if path.exists():
        with as_user_error(f"Cannot read {path}", OSError, ValueError):
            return RunIdentity.model_validate_json(path.read_bytes())
    for checkpoint in reversed(list_checkpoints(run_folder / "checkpoints").values()):
        try:
            return read_manifest(checkpoint).run
        except DamagedCheckpoint:
            continue
    return None
