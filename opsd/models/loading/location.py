"""Where a model's files are: in a folder, or at one commit on the hub."""

from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from transformers.utils import cached_file

from opsd.errors import UserError, blame
from opsd.models.loading.hub import ADAPTER_CONFIG, pin

_WHOLE_WEIGHTS = ("model*.safetensors", "pytorch_model*.bin")


@dataclass(frozen=True)
class Location:
    name: str  # an absolute folder, or a name on the hub
    hub_arguments: Mapping[str, Any] = field(default_factory=dict, hash=False)  # for `from_pretrained`

    @property
    def revision(self) -> str | None:
        """The hub commit that it is read at; None for a folder."""
        return self.hub_arguments.get("revision")

    def file(self, filename: str) -> Path | None:
        """Return one of its files, fetched from the hub if need be, or None if it has no such file."""
        path = cached_file(
            self.name,
            filename,
            _raise_exceptions_for_missing_entries=False,
            _raise_exceptions_for_connection_errors=False,
            **self.hub_arguments,
        )
        return Path(path) if path else None

    def holds_adapter(self) -> bool:
        """Return whether it holds a PEFT adapter, whose base lies elsewhere."""
        if self.hub_arguments:
            return self.file(ADAPTER_CONFIG) is not None
        return is_adapter(Path(self.name))


def locate(role: str, name: str, revision: str | None, processor_settings: Mapping[str, Any]) -> Location:
    """Find a folder or a hub model. The processor's settings may name the hub's cache, and keep to it."""
    folder = Path(name).expanduser()
    if folder.is_dir():
        # An adapter records where its base is, and must find it from any working directory.
        return Location(str(folder.resolve()))
    if folder.exists():
        raise UserError("it is a file. Name the folder that holds the model")
    if name.count("/") > 1 or name.startswith(("/", ".", "~")):
        raise UserError("no such folder")
    cache_dir = processor_settings.get("cache_dir")
    local_files_only = processor_settings.get("local_files_only", False)
    # A slip in a path such as runs/first leaves what could also be a name on the hub.
    is_likely_a_path = "/" in name and folder.parent.is_dir()
    with blame("no such folder. As a name on the hub", ",") if is_likely_a_path else nullcontext():
        return Location(name, pin(role, name, revision, cache_dir, local_files_only))


def is_adapter(folder: Path) -> bool:
    """Return whether a folder holds an adapter and no whole weights. Some trainers leave a config.json beside one."""
    has_whole_weights = any(path for pattern in _WHOLE_WEIGHTS for path in folder.glob(pattern))
    return (folder / ADAPTER_CONFIG).is_file() and not has_whole_weights
