"""The check that a checkpoint or an adapter is applied to the very weights that it was trained on."""

import json
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import torch

from opsd.checkpoints import is_checkpoint, read_manifest
from opsd.errors import UserError, as_user_error
from opsd.holders import BASE_FILE
from opsd.identity.models import model_parts, sampled_weights_part
from opsd.identity.parts import InputKind, changed_parts
from opsd.identity.record import read_identity
from opsd.models import PretrainedModel, open_base_lazily, weights_fingerprint
from opsd.plugins import STUDENT

_BASE_KEYS = ("student.model", "student.model weights")


def adapter_files(fingerprints: Mapping[str, str]) -> dict[str, str]:
    """Return `{name: text}` of the file that goes beside an adapter, with the digests of its base model's weights."""
    base = {key: fingerprints[key] for key in _BASE_KEYS if key in fingerprints}
    return {BASE_FILE: json.dumps(base, indent=2)}


def recorded_digests(folder: Path) -> dict[str, str]:
    """Return the digests that a checkpoint or an adapter has recorded of its inputs, which include its base model.

    The result is empty for an adapter from another trainer.
    """
    if is_checkpoint(folder):
        return read_manifest(folder).run.fingerprints
    path = folder / BASE_FILE
    if path.exists():
        with as_user_error(f"Cannot read {path}", OSError, ValueError, TypeError):
            return dict(json.loads(path.read_bytes()))
    folder = folder.resolve()
    run = read_identity(folder.parent) if folder.name.startswith("final") else None
    return run.fingerprints if run else {}


def require_recorded_bases(model: PretrainedModel) -> None:
    """Raise a `UserError` if an adapter or checkpoint in `model` was trained on other weights than its base has."""
    for depth, holder in enumerate(model.holders):
        recorded = recorded_digests(holder.folder)
        if not recorded:
            continue
        base = replace(model, role=STUDENT, holders=model.holders[:depth])
        parts = model_parts(base)
        if "student.model weights" not in recorded:  # runs before 0.3.0 kept only a sample of the weights
            fingerprint = weights_fingerprint(*open_base_lazily(base, torch.bfloat16))
            parts.append(sampled_weights_part("student.model", fingerprint))
        if any(part.kind is InputKind.WEIGHTS for part in changed_parts(recorded, parts)):
            problem = f"{base.source} has other weights than the run of {holder.location.name} began with"
            raise UserError(f"{model.role}.model: {problem}.")
