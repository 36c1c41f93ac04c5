"""Ties a checkpoint or an adapter to the weights that it was trained over."""

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from opsd.errors import UserError, as_user_error
from opsd.identity.models import model_parts, sampled_weights_part
from opsd.identity.parts import Kind, changed_parts
from opsd.identity.record import read_identity
from opsd.models import PretrainedModel, weights_fingerprint

_BASE_FILE = "opsd_base.json"
_BASE_KEYS = ("student.model", "student.model weights")


def adapter_files(fingerprints: Mapping[str, str]) -> dict[str, str]:
    """Return the file, by name, by which an adapter knows its base wherever it is copied."""
    base = {key: fingerprints[key] for key in _BASE_KEYS if key in fingerprints}
    return {_BASE_FILE: json.dumps(base, indent=2)}


def base_of_adapter(folder: Path) -> dict[str, str]:
    """Return the digests of an adapter's base. They are empty for an adapter that opsd knows nothing about."""
    path = folder / _BASE_FILE
    if path.exists():
        with as_user_error(f"Cannot read {path}", OSError, ValueError, TypeError):
            return dict(json.loads(path.read_bytes()))
    folder = folder.resolve()
    run = read_identity(folder.parent) if folder.name.startswith("final") else None
    return run.fingerprints if run else {}


def require_same_base(
    recorded: Mapping[str, str],
    trained: Path,
    base: PretrainedModel,
    model: Any,
    read: Callable[[Tensor], Tensor] = Tensor.detach,
) -> None:
    """Refuse `base`, which is loaded as `model`, unless the checkpoint or adapter `trained` began with its weights."""
    parts = [*model_parts(base), sampled_weights_part("student.model", weights_fingerprint(model, read))]
    if any(part.kind is Kind.WEIGHTS for part in changed_parts(recorded, parts)):
        raise UserError(f"{base.name} has other weights than the run of {trained} began with.")
