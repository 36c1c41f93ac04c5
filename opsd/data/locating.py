"""Turns a row's media name into a file, a download or embedded bytes."""

import base64
import binascii
import re
from collections.abc import Callable, Iterable
from functools import cached_property
from pathlib import Path

from opsd.data.placements import AS_WRITTEN, MediaFolders
from opsd.data.relocation import MediaName, Relocation
from opsd.errors import UserError

_BASE64_IMAGE = re.compile(r"(/9j/|iVBORw0KGg|R0lGOD|UklGR)[A-Za-z0-9+/=\s]{40}[^.]*")  # as VLMEvalKit's tables have
_URL_SCHEMES = ("http://", "https://")


def is_embedded(name: str) -> bool:
    return name.startswith("data:") or bool(_BASE64_IMAGE.fullmatch(name))


class MediaLocator:
    """Finds the media of one data file."""

    def __init__(
        self, folders: MediaFolders, fetch: Callable[[str], Path | str], all_names: Callable[[], Iterable[MediaName]]
    ) -> None:
        """`fetch` is given each URL. `all_names` reads the whole file, and is called only if a name is relocated."""
        self._folders = folders
        self._fetch = fetch
        self._all_names = all_names

    def __call__(self, name: str | bytes, kind: str, field: str) -> Path | str | bytes:
        if isinstance(name, bytes):
            return name
        if name.startswith(_URL_SCHEMES):
            return self._fetch(name)
        if is_embedded(name):
            try:
                return base64.b64decode(name.rpartition(",")[2])
            except (binascii.Error, ValueError):
                raise UserError(f"an embedded {kind} is not valid base64") from None
        return self._find_file(name, kind, field)

    def _find_file(self, name: str, kind: str, field: str) -> Path:
        fits = self._folders.placements(name, kind)
        if not fits:
            raise UserError(
                f"{kind} {name:.300} does not exist in {self._folders.first}; set data.media_root to where paths start"
            )
        if len(fits) > 1:
            raise UserError(
                f"{kind} {name} could be any of {len(fits)} files, such as {fits[0].path} and {fits[1].path}; "
                "set data.media_root to the right folder"
            )
        (placement,) = fits
        if placement.rank != AS_WRITTEN and (objection := self._relocation.objection(placement, field)):
            raise UserError(f"{kind} {name} {objection}; mend the path, or set data.media_root to the right folder")
        return Path(placement.path)

    @cached_property
    def _relocation(self) -> Relocation:
        names = self._all_names()
        paths = (name for name in names if not name.text.startswith(_URL_SCHEMES) and not is_embedded(name.text))
        return Relocation(paths, self._folders)
