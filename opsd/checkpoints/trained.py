"""Lays a training checkpoint's weights over its base model, without an engine."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import Tensor

from opsd.checkpoints.manifest import MANIFEST, Manifest, verify_files
from opsd.checkpoints.stop_ids import trained_eos_ids
from opsd.config import build_config
from opsd.distributed import universal
from opsd.models import PretrainedModel, add_lora, freeze_parts
from opsd.objectives import checkpoint_names


def is_checkpoint(folder: Path) -> bool:
    return (folder / MANIFEST).exists() or (folder / "zero").is_dir()


def open_trained(
    model: Any, read_base: Callable[[Tensor], Tensor], base: PretrainedModel, folder: Path, manifest: Manifest
) -> tuple[Any, Callable[[Tensor], Tensor]]:
    """The transformers or PEFT model that saves `model`, and what reads any of its weights as it was trained."""
    verify_files(
        folder, [(name, seal) for name, seal in manifest.files.items() if name.endswith(f"/{universal.MASTER}.pt")]
    )
    config = build_config(manifest.run.settings, {})
    targets, lora = freeze_parts(model, base.family, config.student, manifest.files), config.student.lora
    exported = add_lora(model, targets, lora) if lora else model
    names = checkpoint_names(base.family, model)

    def read(weight: Tensor) -> Tensor:
        if weight not in names:
            return read_base(weight)
        return universal.read_state(folder, names[weight], universal.MASTER).to(weight.dtype).view(weight.shape)

    return exported, read


def load_trained(model: Any, base: PretrainedModel, folder: Path, manifest: Manifest) -> None:
    """Into a `model` that is whole."""
    _, read = open_trained(model, Tensor.detach, base, folder, manifest)
    for weight in model.parameters():
        weight.detach().copy_(read(weight))
    model.generation_config.eos_token_id = trained_eos_ids(model, base, manifest.run.stop_ids)
