"""Resolution of a model's name through any adapters and checkpoints ("holders"), down to a whole base model."""

import logging
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from opsd.checkpoints import is_checkpoint, list_checkpoints
from opsd.errors import UserError, as_user_error
from opsd.holders.peft_adapters import PeftAdapter
from opsd.holders.training_checkpoints import TrainingCheckpoint
from opsd.models import Holder, Location, PretrainedModel, locate

log = logging.getLogger(__name__)

_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
_VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")
# Of a processor's settings, these say where a job found its files and whether it trusted them.
_SETTINGS_OF_ONE_JOB = ("cache_dir", "local_files_only", "revision", "trust_remote_code")
_RUN_FILES = (".lock", "config.yaml", "metrics.jsonl", "checkpoints")


class MissingBase(UserError):
    """The model that an adapter or a checkpoint was trained over cannot be found."""


@dataclass(frozen=True)
class Lineage:
    """A whole model, and the adapters and checkpoints that apply on top of it."""

    base: Location  # of the whole model
    holders: tuple[PeftAdapter | TrainingCheckpoint, ...] = ()  # in the order in which they apply


def open_model(
    role: str,
    name: str,
    processor_settings: Mapping[str, Any],
    revision: str | None = None,
    template_kwargs: Mapping[str, Any] | None = None,
    moved_base: str | None = None,
    known: Collection[Location] = (),
) -> PretrainedModel:
    """Open a whole model, an adapter, a checkpoint or a run folder, without loading its weights.

    Args:
        role: The model's section of the settings, such as `student`.
        name: A path, or a name on the hub.
        processor_settings: Keywords for the processor, which override those that the model was trained with.
        revision: The revision on the hub.
        template_kwargs: Keywords for the chat template.
        moved_base: A model to use in place of the base that `name` has recorded.
        known: Locations that have been resolved already, so that the hub is not asked for them again.
    """
    revision = revision or processor_settings.get("revision")
    lineage = trace_lineage(role, name, revision, processor_settings, moved_base, known)
    processor_location, trained_processor_settings = _trained_processor(lineage)
    settings = trained_processor_settings | dict(processor_settings)
    pretrained = PretrainedModel.open(role, lineage.base, settings, template_kwargs, processor_location)
    for holder in lineage.holders:
        with as_user_error(f"{role}.model: cannot load {holder.location.name}", UserError):
            pretrained = holder.applied_to(pretrained)
        # An adapter has learnt to fit the rounded weights that it was trained over.
        pretrained = replace(pretrained, quantization=holder.quantization or pretrained.quantization)
    pretrained = replace(pretrained, holders=lineage.holders)
    if revision and not pretrained.source_revision:
        log.warning(f"{role}.revision is not used: {name} is a folder.")
    return pretrained


def trace_lineage(
    role: str,
    name: str,
    revision: str | None,
    processor_settings: Mapping[str, Any],
    moved_base: str | None = None,
    known: Collection[Location] = (),
) -> Lineage:
    """Follow `name` through adapters and checkpoints to the whole model under them.

    `revision` applies to the first model of that chain that is on the hub. The arguments are those of `open_model`.
    """
    holders: list[PeftAdapter | TrainingCheckpoint] = []
    known_on_hub: dict[tuple[str, str | None], Location] = {
        (location.name, location.revision): location for location in known if location.revision
    }
    while True:
        with _explaining_failure(role, name, holders):
            location = known_on_hub.get((name, revision))
            if location is None:
                location = locate(role, newest_model_in(name), revision, processor_settings)
            holder = _open_holder(location)
            if holder in holders:
                raise UserError("it is its own base")
        if holder is None:
            return Lineage(location, tuple(holders))
        name = holder.base
        is_revision_used_up = bool(location.revision)  # this holder is on the hub, so `revision` was its own
        if is_revision_used_up or not revision:
            revision = holder.base_revision
        if moved_base and not holders:
            name = moved_base
            revision = None
        holders.insert(0, holder)


def newest_model_in(name: str) -> str:
    """Return a run folder's `final/`, or else its newest checkpoint. A model's folder or hub name is returned as it is.

    A folder that has none of these raises a `UserError`.
    """
    folder = Path(name).expanduser()
    holds_model = any((folder / file).is_file() for file in ("config.json", "adapter_config.json"))
    if holds_model or not folder.is_dir() or is_checkpoint(folder):
        return name
    if (folder / "final").is_dir():
        return str(folder / "final")
    checkpoints = list_checkpoints(folder / "checkpoints") or list_checkpoints(folder)
    if checkpoints:
        return str(checkpoints[max(checkpoints)])
    if any((folder / file).exists() for file in _RUN_FILES):
        raise UserError("that run has no weights yet: it has neither a checkpoint nor a final/")
    raise UserError("the folder holds no model, adapter, checkpoint or run, and has no config.json")


@contextmanager
def _explaining_failure(role: str, name: str, holders: Sequence[Holder]) -> Iterator[None]:
    """Reword a failure to open `name`. If it is the base of one of `holders`, name that and raise `MissingBase`."""
    if not holders:
        with as_user_error(f"{role}.model: cannot load {name}"):
            yield
        return
    try:
        with as_user_error(f"{role}.model: {holders[0].location.name} was trained over {name}, which cannot be loaded"):
            yield
    except UserError as error:
        raise MissingBase(error) from None


def _open_holder(location: Location) -> PeftAdapter | TrainingCheckpoint | None:
    """Open the checkpoint or the adapter at `location`, or return None if it is a whole model."""
    if not location.revision and is_checkpoint(Path(location.name)):
        return TrainingCheckpoint.open(location)
    if location.contains_adapter():
        return PeftAdapter.open(location)
    return None


def _trained_processor(lineage: Lineage) -> tuple[Location | None, dict[str, Any]]:
    """Return the processor that the model was last trained with, as a location of files and settings on top of them.

    The location is that of the last adapter with a complete processor, or None for the base model's. The settings are
    those of the checkpoints above it. Training may have used another chat template or image size, without which the
    weights would answer differently.
    """
    location = None
    settings: dict[str, Any] = {}
    for holder in lineage.holders:
        if isinstance(holder, TrainingCheckpoint):
            run_settings = holder.config.student.processor
            settings |= {key: value for key, value in run_settings.items() if key not in _SETTINGS_OF_ONE_JOB}
        elif _has_whole_processor(holder.location, lineage.base):
            location = holder.location
            settings = {}
    return location, settings


def _has_whole_processor(adapter: Location, base: Location) -> bool:
    """Return whether an adapter comes with a tokenizer, and with a media processor too if its base has one."""
    has_tokenizer = adapter.file("tokenizer_config.json") and _has_any_file(adapter, _VOCABULARY_FILES)
    if not has_tokenizer:
        return False
    return _has_any_file(adapter, _PROCESSOR_FILES) or not _has_any_file(base, _PROCESSOR_FILES)


def _has_any_file(location: Location, names: Sequence[str]) -> bool:
    """Return whether the folder or hub repository at `location` has any of the named files."""
    return any(location.file(name) for name in names)
