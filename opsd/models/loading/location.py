"""The location of a model's files: a local folder, or one commit of a hub repository."""

from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from transformers.utils import cached_file

from opsd.errors import UserError, blame
from opsd.models.loading.hub import ADAPTER_CONFIG, pin_revision

_FULL_WEIGHT_PATTERNS = ("model*.safetensors", "pytorch_model*.bin")


@dataclass(frozen=True)
class Location:
    """A local folder, or a hub repository that is pinned to one commit.

    Attributes:
        name: The absolute path of the folder, or the name on the hub.
        hub_arguments: Keyword arguments for `from_pretrained`, including the commit. Empty for a folder.
    """

    name: str
    hub_arguments: Mapping[str, Any] = field(default_factory=dict, hash=False)

    @property
    def revision(self) -> str | None:
        """The hub commit, or `None` for a folder."""
        return self.hub_arguments.get("revision")

    def file(self, filename: str) -> Path | None:
        """Return the local path of one of its files, downloading it if necessary, or `None` if it is not available."""
        path = cached_file(
            self.name,
            filename,
            _raise_exceptions_for_missing_entries=False,
            _raise_exceptions_for_connection_errors=False,
            **self.hub_arguments,
        )
        return Path(path) if path else None

    def contains_adapter(self) -> bool:
        """Return whether this location contains a PEFT adapter, whose base model is stored elsewhere."""
        if self.hub_arguments:
            return self.file(ADAPTER_CONFIG) is not None
        return is_adapter(Path(self.name))


def locate(role: str, name: str, revision: str | None, processor_settings: Mapping[str, Any]) -> Location:
    """Resolve a model's name to a local folder, or else to one commit on the hub.

    `processor_settings` may contain `cache_dir` and `local_files_only`, which apply to all of the model's files.

    Raises:
        UserError: If `name` is neither a folder nor an available hub model.
    """
    folder = Path(name).expanduser()
    if folder.is_dir():
        # The path is absolute because an adapter records it, and must find its base from any working directory.
        return Location(str(folder.resolve()))
    if folder.exists():
        raise UserError("it is a file. Name the folder that holds the model")
    if name.count("/") > 1 or name.startswith(("/", ".", "~")):
        raise UserError("no such folder")

    cache_dir = processor_settings.get("cache_dir")
    local_files_only = processor_settings.get("local_files_only", False)
    # A mistyped path such as runs/first is also a valid hub name, so its error mentions both interpretations.
    is_likely_a_path = "/" in name and folder.parent.is_dir()
    error_context = blame("no such folder. As a name on the hub", ",") if is_likely_a_path else nullcontext()
    with error_context:
        return Location(name, pin_revision(role, name, revision, cache_dir, local_files_only))


def is_adapter(folder: Path) -> bool:
    """Return whether a folder contains a PEFT adapter and no full model weights.

    The absence of config.json would be no test, since some trainers save one beside an adapter.
    """
    has_full_weights = any(any(folder.glob(pattern)) for pattern in _FULL_WEIGHT_PATTERNS)
    return (folder / ADAPTER_CONFIG).is_file() and not has_full_weights
