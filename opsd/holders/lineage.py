"""Follows a name from holder to base, down to a whole model, and opens the model that they make together."""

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
    base: Location  # of the whole model
    holders: tuple[PeftAdapter | TrainingCheckpoint, ...] = ()  # in the order in which they lie over it


def open_model(
    role: str,
    name: str,
    processor_settings: Mapping[str, Any],
    revision: str | None = None,
    template_kwargs: Mapping[str, Any] | None = None,
    moved_base: str | None = None,
    known: Collection[Location] = (),
) -> PretrainedModel:
    """Open anything that holds a model, without its weights.

    `moved_base` stands for the base that `name` records. The hub is not asked again for a commit that is `known`.
    """
    revision = revision or processor_settings.get("revision")
    lineage = trace_lineage(role, name, revision, processor_settings, moved_base, known)
    processor_location, trained_settings = _trained_processor(lineage)
    settings = trained_settings | dict(processor_settings)
    pretrained = PretrainedModel.at(role, lineage.base, settings, template_kwargs, processor_location)
    for holder in lineage.holders:
        with as_user_error(f"{role}.model: cannot load {holder.location.name}", UserError):
            pretrained = holder.laid_over(pretrained)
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
    """Find the whole model under `name`, and the holders between the two. `revision` is of the first on the hub."""
    holders: list[PeftAdapter | TrainingCheckpoint] = []
    on_hub: dict[tuple[str, str | None], Location] = {
        (location.name, location.revision): location for location in known if location.revision
    }
    while True:
        with _explaining_failure(role, name, holders):
            location = on_hub.get((name, revision)) or locate(role, newest_model_in(name), revision, processor_settings)
            holder = _open_holder(location)
            if holder in holders:
                raise UserError("it is its own base")
        if holder is None:
            return Lineage(location, tuple(holders))
        name = holder.base
        revision = (None if location.revision else revision) or holder.base_revision
        if moved_base and not holders:
            name = moved_base
            revision = None
        holders.insert(0, holder)


def newest_model_in(name: str) -> str:
    """Return a run folder's final model, or else its newest checkpoint. Any other name stays as it is."""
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
    """Say which model could not be loaded, and which of the `holders` so far named it."""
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
    if not location.revision and is_checkpoint(Path(location.name)):
        return TrainingCheckpoint.open(location)
    if location.holds_adapter():
        return PeftAdapter.open(location)
    return None


def _trained_processor(lineage: Lineage) -> tuple[Location | None, dict[str, Any]]:
    """Return the adapter whose processor files replace the base's, and the settings that later runs laid over them.

    Training may have brought a chat template or an image size, without which the weights would answer otherwise.
    """
    location = None
    settings: dict[str, Any] = {}
    for holder in lineage.holders:
        if isinstance(holder, TrainingCheckpoint):
            given = holder.config.student.processor
            settings |= {key: value for key, value in given.items() if key not in _SETTINGS_OF_ONE_JOB}
        elif _has_whole_processor(holder.location, lineage.base):
            location = holder.location
            settings = {}
    return location, settings


def _has_whole_processor(adapter: Location, base: Location) -> bool:
    if not (adapter.file("tokenizer_config.json") and any(map(adapter.file, _VOCABULARY_FILES))):
        return False
    return any(map(adapter.file, _PROCESSOR_FILES)) or not any(map(base.file, _PROCESSOR_FILES))
