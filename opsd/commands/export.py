"""`opsd export`: a training checkpoint, laid over its base model, as a plain Hugging Face folder."""

import logging
from pathlib import Path

import torch

from opsd.checkpoints import (
    is_checkpoint,
    list_checkpoints,
    open_trained,
    read_manifest,
    write_model,
)
from opsd.config import build_config
from opsd.errors import UserError
from opsd.identity import adapter_files, require_same_base
from opsd.models import PretrainedModel, open_lazily
from opsd.reporting import read_metrics, set_up_messages
from opsd.scores import HeldOutScores

log = logging.getLogger(__name__)


def export(source: Path, destination: Path, best: bool, merge_lora: bool, base_model: str | None) -> None:
    set_up_messages(is_main=True)
    folder, destination = _choose(source, best), destination.absolute()
    if destination.exists() and (not destination.is_dir() or any(destination.iterdir())):
        raise UserError(f"{destination} exists. Name a new folder.")
    manifest = read_manifest(folder)
    config = build_config(manifest.run.settings, {})
    if merge_lora and not config.student.lora:
        raise UserError(f"--merge-lora: {folder} was trained without LoRA, so there is nothing to merge.")

    name, revision = (base_model, None) if base_model else (manifest.run.base_model, manifest.run.base_revision)
    try:
        base = PretrainedModel.open("student", name, config.student.processor, revision)
    except UserError as error:
        raise UserError(f"{error}. If the model has moved, give its place with --base-model.") from None
    model, read_base = open_lazily(base, getattr(torch, manifest.run.dtype))
    require_same_base(manifest.run.fingerprints, folder, base, model, read_base)
    exported, read = open_trained(model, read_base, base, folder, manifest)
    write_model(
        exported, base, destination, merge_lora, read, manifest.run.stop_ids, adapter_files(manifest.run.fingerprints)
    )
    log.info(f"Step {manifest.step} is in {destination}")


def _choose(source: Path, best: bool) -> Path:
    if is_checkpoint(source):
        if best:
            raise UserError(f"--best chooses among a run's checkpoints, and {source} is one checkpoint.")
        return source
    saved = list_checkpoints(source / "checkpoints")
    if not saved:
        raise UserError(f"{source} is neither a checkpoint nor a run folder that holds one.")
    if not best:
        return saved[max(saved)]
    scores = HeldOutScores.of(read_metrics(source))
    step = scores.best_step(saved)
    if step is None:
        raise UserError(f"--best: no checkpoint of {source} was evaluated. That needs data.eval.")
    if not scores.beats_start(step):
        log.warning(
            f"No checkpoint beat the start: {scores.name} was {scores.formatted(0)} before training, and is "
            f"{scores.formatted(step)} at step {step}."
        )
    return saved[step]
