"""Finds the settings of the run that a model came from."""

from pathlib import Path

from opsd.checkpoints import is_checkpoint, read_manifest
from opsd.config import Config, build_config, load_config
from opsd.errors import as_user_error
from opsd.holders.lineage import newest_model_in


def trained_settings(name: str) -> Config | None:
    """Return the settings behind a run folder, its final/ or one of its checkpoints. Other models have none."""
    with as_user_error(f"Cannot load {name}"):
        folder = Path(newest_model_in(name)).expanduser().resolve()
    if is_checkpoint(folder):
        return build_config(read_manifest(folder).run.settings, {})
    stored = folder.parent / "config.yaml"
    if folder.is_dir() and folder.name.startswith("final") and (folder.parent / "metrics.jsonl").is_file():
        return load_config(str(stored)) if stored.is_file() else None
    return None
