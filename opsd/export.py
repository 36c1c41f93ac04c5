"""`opsd export`: a training checkpoint, laid over its base model, as a plain Hugging Face folder."""

import logging
from pathlib import Path

import torch

from opsd.checkpoints.hugging_face import write_model
from opsd.checkpoints.identity import weights_fingerprint
from opsd.checkpoints.keeper import best_step
from opsd.checkpoints.manifest import MANIFEST, list_checkpoints, read_manifest, verify_files
from opsd.config.loading import build_config
from opsd.errors import UserError
from opsd.models.checkpoint import Checkpoint
from opsd.models.network import Network
from opsd.models.trainable import add_lora, freeze_parts, lora_targets
from opsd.objectives.student import Student
from opsd.reporting.console import set_up_messages
from opsd.reporting.records import METRICS_FILE, accuracies_in, read_records
from opsd.runtime.universal import MASTER, read_state, trained_weights

log = logging.getLogger(__name__)


def export_checkpoint(source: Path, destination: Path, best: bool, merge_lora: bool, base_model: str | None) -> None:
    set_up_messages(is_main=True)
    folder, destination = _choose(source, best), destination.absolute()
    if destination.exists() and (not destination.is_dir() or any(destination.iterdir())):
        raise UserError(f"{destination} exists. Name a new folder.")
    manifest = read_manifest(folder)
    verify_files(folder, [(name, seal) for name, seal in manifest.files.items() if name.endswith(f"/{MASTER}.pt")])
    config = build_config(manifest.run.settings, {})
    lora = config.student.lora
    if merge_lora and not lora:
        raise UserError(f"--merge-lora: {folder} was trained without LoRA, so there is nothing to merge.")

    try:
        base = Checkpoint.open("student", base_model or manifest.run.base_model, config.student.processor)
    except UserError as error:
        raise UserError(f"{error}. If the model has moved, give its place with --base-model.") from None
    model = base.load_model(getattr(torch, manifest.run.dtype), torch.device("cpu"))
    if weights_fingerprint(model) != manifest.run.fingerprints["student.model"]:
        raise UserError(f"{base.name} has other weights than the run began with. Name those with --base-model.")
    freeze_parts(model, base.family, config.student)
    exported = add_lora(model, lora_targets(model, base.family, lora), lora) if lora else model
    parts = base.family.parts(model)
    student = Student(Network(base.family, parts, None), parts.head.weight, config.loss)
    for name, weight in trained_weights(student).items():
        weight.detach().copy_(read_state(folder, name, MASTER))
    write_model(exported, base, destination, merge_lora)
    log.info(f"Step {manifest.step} is in {destination}")


def _choose(source: Path, best: bool) -> Path:
    if (source / MANIFEST).exists() or (source / "zero").is_dir():
        if best:
            raise UserError(f"--best chooses among a run's checkpoints, and {source} is one checkpoint.")
        return source
    saved = list_checkpoints(source / "checkpoints")
    if not saved:
        raise UserError(f"{source} is neither a checkpoint nor a run folder that holds one.")
    step = best_step(saved, accuracies_in(read_records(source / METRICS_FILE))) if best else max(saved)
    if step is None:
        raise UserError(f"--best: no checkpoint of {source} was evaluated. That needs data.eval.")
    return saved[step]
