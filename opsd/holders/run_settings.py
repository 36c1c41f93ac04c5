"""Lookup of the settings of the run that trained a model."""

from pathlib import Path

from opsd.checkpoints import is_checkpoint, read_manifest
from opsd.config import Config, build_config, load_config
from opsd.errors import as_user_error
from opsd.holders.lineage import newest_model_in


def load_run_config(name: str) -> Config | None:
    """Return the settings of the run behind a run folder, its `final/` or a checkpoint, or None for any other model."""
    with as_user_error(f"Cannot load {name}"):
        folder = Path(newest_model_in(name)).expanduser().resolve()
    if is_checkpoint(folder):
        return build_config(read_manifest(folder).run.settings, {})
    run_folder = folder.parent
    is_final_model = folder.is_dir() and folder.name.startswith("final") and (run_folder / "metrics.jsonl").is_file()
    config_file = run_folder / "config.yaml"
    if is_final_model and config_file.is_file():
        return load_config(str(config_file))
    return None
