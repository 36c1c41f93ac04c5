"""Lays a training checkpoint's weights over its base model, without an engine."""

from pathlib import Path
from typing import Any

from opsd.checkpoints.manifest import MANIFEST, Manifest, verify_files
from opsd.config import build_config
from opsd.distributed import universal
from opsd.errors import UserError
from opsd.models import PlainBackbone, PretrainedModel, add_lora, freeze_parts, weights_fingerprint
from opsd.objectives import Student


def is_checkpoint(folder: Path) -> bool:
    return (folder / MANIFEST).exists() or (folder / "zero").is_dir()


def load_trained(model: Any, base: PretrainedModel, folder: Path, manifest: Manifest) -> Any:
    """Changes `model`, and returns the transformers or PEFT model that saves it."""
    verify_files(
        folder, [(name, seal) for name, seal in manifest.files.items() if name.endswith(f"/{universal.MASTER}.pt")]
    )
    if weights_fingerprint(model) != manifest.run.fingerprints["student.model"]:
        raise UserError(f"{base.name} has other weights than the run of {folder} began with.")
    config = build_config(manifest.run.settings, {})
    targets, lora = freeze_parts(model, base.family, config.student, manifest.files), config.student.lora
    exported = add_lora(model, targets, lora) if lora else model
    student = Student(PlainBackbone(base.family, model))  # both paths name the weights alike
    for name, weight in universal.trained_weights(student).items():
        weight.detach().copy_(universal.read_state(folder, name, universal.MASTER))
    return exported
