"""`opsd export`: a checkpoint, an adapter or a run's final/, as a Hugging Face folder and on the hub."""

import logging
import shutil
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch

from opsd.atomic_io import flush, partial_path, publish
from opsd.checkpoints import is_checkpoint, list_checkpoints, read_manifest, write_model
from opsd.errors import UserError, as_user_error
from opsd.holders import MissingBase, load_run_config, open_model
from opsd.identity import adapter_files, read_identity, recorded_digests, require_recorded_bases
from opsd.models import PretrainedModel, WeightReader, is_adapter, open_lazily, rounding_reader
from opsd.plugins import STUDENT
from opsd.reporting import read_metrics, set_up_console_logging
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
    """Write a trained model as a Hugging Face folder with a model card, and upload it if asked.

    Args:
        source: A checkpoint, an adapter, a run's `final/`, or a run folder for its newest checkpoint.
        destination: The folder to write, which must be new or empty.
        best: Whether to take the run's checkpoint with the best held-out score instead of the newest.
        merge_lora: Whether to write whole weights in place of an adapter.
        base_model: Where the base model is, if it has moved since training.
        push_to_hub: The hub repository to upload to, if any.
        public: Whether that repository is public.
    """
    set_up_console_logging(is_main=True)
    if public and push_to_hub is None:
        raise UserError("--public has no effect without --push-to-hub.")
    folder = _choose_model_folder(source, best)
    destination = destination.absolute()
    if destination.exists() and (not destination.is_dir() or any(destination.iterdir())):
        raise UserError(f"{destination} exists. Name a new folder.")
    repository = None if push_to_hub is None else HubRepository.checked(push_to_hub, public)
    trained = _open_source(folder, base_model)
    if merge_lora and not (trained.adapter or is_adapter(folder)):
        raise UserError(f"--merge-lora: {folder} holds no adapter, so there is nothing to merge.")
    if repository and trained.adapter and not trained.overlays and not merge_lora:
        _require_base_on_hub(trained)
    require_recorded_bases(trained)

    card = _build_card(folder, trained, repository) if trained.holders else None
    if repository:
        repository.create()  # after the checks, so that a mistake leaves no empty repository
    if trained.holders:
        _write_trained_model(trained, destination, merge_lora, card)
    else:
        _copy_whole_model(folder, destination)

    description = f"step {card.step}" if card else "the model"
    log.info(f"{description.capitalize()} is in {destination}")
    if repository:
        repository.upload(destination, f"Upload {description} with opsd")


def _write_trained_model(trained: PretrainedModel, destination: Path, merge_lora: bool, card: ModelCard | None) -> None:
    """Write a checkpoint or an adapter to `destination`, in the dtype that it was trained in if that is known."""
    default_dtype = trained.family.config.dtype or torch.float32
    dtype = getattr(torch, card.identity.dtype) if card else default_dtype
    model, read_weight = _open_weights(trained, dtype)
    base_digests = recorded_digests(trained.holders[-1].folder)
    write_model(
        model,
        trained,
        destination,
        merge_lora,
        whole=read_weight,
        adapter_files=adapter_files(base_digests),
        card=card.text if card else None,
    )


def _open_source(folder: Path, base_model: str | None) -> PretrainedModel:
    """Open the model in `folder` without its weights, or raise a `UserError` if there is nothing to export.

    Its run's processor settings are used, since they may say where the base model's files are cached.
    """
    run_config = load_run_config(str(folder))
    processor = {}
    if run_config:
        processor = {key: value for key, value in run_config.student.processor.items() if key != "revision"}
    try:
        trained = open_model(STUDENT, str(folder), processor, moved_base=base_model)
    except MissingBase as error:
        raise UserError(f"{error}. If the model has moved, give its place with --base-model.") from None
    if not trained.holders and (run_config is None or base_model):
        needless = "--base-model" if run_config else "export"
        raise UserError(f"{folder} is a whole model already, and needs no {needless}.")
    return trained


def _copy_whole_model(final: Path, destination: Path) -> None:
    """Copy a run's `final/` to `destination`, where it appears only once it is complete."""
    partial = partial_path(destination)
    with as_user_error(f"Cannot write the model to {destination}"), ExitStack() as cleanup:
        cleanup.callback(shutil.rmtree, partial, ignore_errors=True)  # finds nothing, unless the copying fails
        shutil.rmtree(partial, ignore_errors=True)
        shutil.copytree(final, partial)
        for path in partial.rglob("*"):
            flush(path)
        publish(destination)


def _open_weights(trained: PretrainedModel, dtype: torch.dtype) -> tuple[Any, WeightReader]:
    """Return the transformers or PEFT model to write, and a function that loads one of its weights on demand."""
    model, read = open_lazily(trained, dtype)
    read_base = rounding_reader(model, trained, read)
    if trained.adapter is None:
        return model, read_base
    base_weights = set(model.parameters())
    adapted = trained.adapter.attach(model, trained.family)

    def read_weight(weight: torch.Tensor) -> torch.Tensor:
        """Load a base weight from its file. The adapter's weights are in memory already."""
        return read_base(weight) if weight in base_weights else weight.detach()

    return adapted, read_weight


def _build_card(folder: Path, trained: PretrainedModel, repository: HubRepository | None) -> ModelCard | None:
    """Return the model card of a run's checkpoint or `final/`, or None for a model of which opsd has no record."""
    name = repository.name if repository else None
    parent = folder.resolve().parent
    if is_checkpoint(folder):
        manifest = read_manifest(folder)
        run_folder = parent.parent if parent.name == "checkpoints" else None
        return ModelCard(manifest.run, trained, manifest.step, run_folder, name)
    identity = read_identity(parent) if folder.resolve().name == "final" else None
    if identity is None:
        return None
    last_step = max((line["step"] for line in read_metrics(parent)), default=0)
    return ModelCard(identity, trained, last_step, parent, name)


def _require_base_on_hub(base: PretrainedModel) -> None:
    """Raise a `UserError` if an adapter's base is a local folder, since nobody else could load the uploaded adapter."""
    if not base.revision:
        raise UserError(
            f"--push-to-hub: the adapter's base is the local folder {base.name}, so it would load nowhere else. Add "
            "--merge-lora to upload whole weights, or give the same model's name on the hub with --base-model."
        )


def _choose_model_folder(source: Path, best: bool) -> Path:
    """Return the folder to export: a run's newest checkpoint, or with `best` the one with the best held-out score.

    A run without checkpoints stands for its `final/`. A `source` that is not a run folder is returned as it is.
    """
    checkpoints = list_checkpoints(source / "checkpoints")
    if not checkpoints:
        if best:
            raise UserError(f"--best chooses among a run's checkpoints, and {source} holds none.")
        return source / "final" if (source / "final").is_dir() else source
    if not best:
        return checkpoints[max(checkpoints)]
    scores = HeldOutScores.of(read_metrics(source))
    step = scores.best_step(checkpoints)
    if step is None:
        raise UserError(f"--best: no checkpoint of {source} was evaluated. That needs data.eval.")
    if not scores.beats_start(step):
        log.warning(
            f"No checkpoint beat the start: {scores.name} was {scores.formatted(0)} before training, and is "
            f"{scores.formatted(step)} at step {step}."
        )
    return checkpoints[step]
