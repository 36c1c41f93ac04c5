"""`opsd export`: a training checkpoint, laid over its base model, as a Hugging Face folder and on the hub."""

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
from opsd.sharing import HubRepository, ModelCard

log = logging.getLogger(__name__)


def export(
    source: Path,
    destination: Path,
    best: bool,
    merge_lora: bool,
    base_model: str | None,
    push_to_hub: str | None = None,
    public: bool = False,
) -> None:
    """Write a checkpoint to `destination` with its model card, and upload that to the repository `push_to_hub`."""
    set_up_messages(is_main=True)
    if public and push_to_hub is None:
        raise UserError("--public has no effect without --push-to-hub.")
    folder = _choose(source, best)
    destination = destination.absolute()
    if destination.exists() and (not destination.is_dir() or any(destination.iterdir())):
        raise UserError(f"{destination} exists. Name a new folder.")
    manifest = read_manifest(folder)
    config = build_config(manifest.run.settings, {})
    if merge_lora and not config.student.lora:
        raise UserError(f"--merge-lora: {folder} was trained without LoRA, so there is nothing to merge.")
    repository = None if push_to_hub is None else HubRepository.checked(push_to_hub, public)

    name, revision = (base_model, None) if base_model else (manifest.run.base_model, manifest.run.base_revision)
    try:
        base = PretrainedModel.open("student", name, config.student.processor, revision)
    except UserError as error:
        raise UserError(f"{error}. If the model has moved, give its place with --base-model.") from None
    if repository and config.student.lora and not merge_lora:
        _require_base_on_hub(base)
    model, read_base = open_lazily(base, getattr(torch, manifest.run.dtype))
    require_same_base(manifest.run.fingerprints, folder, base, model, read_base)
    exported, read = open_trained(model, read_base, base, folder, manifest)

    if repository:
        repository.create()  # after the checks, so that a mistake leaves no empty repository
    card = ModelCard(manifest.run, base, manifest.step, _run_folder_of(folder), repository.name if repository else None)
    base_files = adapter_files(manifest.run.fingerprints)
    write_model(exported, base, destination, merge_lora, read, manifest.run.stop_ids, base_files, card.text)
    log.info(f"Step {manifest.step} is in {destination}")
    if repository:
        repository.upload(destination, f"Upload step {manifest.step} with opsd")


def _require_base_on_hub(base: PretrainedModel) -> None:
    """Refuse to upload an adapter that would name a folder of this machine, where nobody else could load it."""
    if not base.revision:
        raise UserError(
            f"--push-to-hub: the adapter's base is the local folder {base.name}, so it would load nowhere else. Add "
            "--merge-lora to upload whole weights, or give the same model's name on the hub with --base-model."
        )


def _run_folder_of(checkpoint: Path) -> Path | None:
    parent = checkpoint.resolve().parent
    return parent.parent if parent.name == "checkpoints" else None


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
