"""Lays a training checkpoint's weights over its base model, without an engine."""

from pathlib import Path
from typing import Any

from opsd.checkpoints.identity import weights_fingerprint
from opsd.checkpoints.manifest import MANIFEST, Manifest, verify_files
from opsd.config.loading import build_config
from opsd.errors import UserError
from opsd.models.checkpoint import Checkpoint
from opsd.models.network import Network
from opsd.models.trainable import add_lora, freeze_parts, lora_targets
from opsd.objectives.student import Student
from opsd.runtime.universal import MASTER, read_state, trained_weights


def is_checkpoint(folder: Path) -> bool:
    return (folder / MANIFEST).exists() or (folder / "zero").is_dir()


def with_trained_weights(model: Any, base: Checkpoint, folder: Path, manifest: Manifest) -> Any:
    """Changes `model`, and returns the transformers or PEFT model that saves it."""
    verify_files(folder, [(name, seal) for name, seal in manifest.files.items() if name.endswith(f"/{MASTER}.pt")])
    if weights_fingerprint(model) != manifest.run.fingerprints["student.model"]:
        raise UserError(f"{base.name} has other weights than the run of {folder} began with.")
    config = build_config(manifest.run.settings, {})
    freeze_parts(model, base.family, config.student)
    lora = config.student.lora
    exported = add_lora(model, lora_targets(model, base.family, lora), lora) if lora else model
    parts = base.family.parts(model)
    student = Student(Network(base.family, parts, None), parts.head.weight, config.loss)
    for name, weight in trained_weights(student).items():
        weight.detach().copy_(read_state(folder, name, MASTER))
    return exported
