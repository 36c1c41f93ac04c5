"""Resolution of the name that a row gives an image or a video into a local file, a download or embedded bytes."""

import base64
import binascii
import re
from collections.abc import Callable, Iterable
from functools import cached_property
from pathlib import Path

from opsd.data.media_search import EXACT_MATCH, MediaFolders
from opsd.data.relocation import MediaName, Relocation
from opsd.errors import UserError

# A JPEG, PNG, GIF or WebP file in base64, as VLMEvalKit's tables have them.
_BASE64_IMAGE = re.compile(r"(/9j/|iVBORw0KGg|R0lGOD|UklGR)[A-Za-z0-9+/=\s]{40}[^.]*")
_URL_SCHEMES = ("http://", "https://")


def is_embedded(name: str) -> bool:
    """Return whether a media name is the content itself, as a `data:` URL or an image in bare base64."""
    return name.startswith("data:") or bool(_BASE64_IMAGE.fullmatch(name))


class MediaLocator:
    """Finds the images and videos that the rows of one data file name.

    Args:
        folders: The folders in which to look for files.
        fetch: Is called with each URL, and returns what to use in its place.
        all_names: Returns every media name in the data file. That reads the whole file, so it is called only if some
            file is not where its name says.
    """

    def __init__(
        self, folders: MediaFolders, fetch: Callable[[str], Path | str], all_names: Callable[[], Iterable[MediaName]]
    ) -> None:
        self._folders = folders
        self._fetch = fetch
        self._all_names = all_names

    def __call__(self, name: str | bytes, kind: str, field: str) -> Path | str | bytes:
        """Return the bytes of an embedded image or video, the result of fetching a URL, or the path of a local file.

        `kind` is `image` or `video`, and `field` is the row's field that has the name, such as `teacher_images`.
        """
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
        """Return the local file that a media name refers to.

        Raises:
            UserError: If no file or several files match, or if the match is not where the name says and the data file's
                other names suggest that it is a different file.
        """
        matches = self._folders.find(name, kind)
        if not matches:
            raise UserError(
                f"{kind} {name:.300} does not exist in {self._folders.primary}; "
                "set data.media_root to where paths start"
            )
        if len(matches) > 1:
            raise UserError(
                f"{kind} {name} could be any of {len(matches)} files, such as {matches[0].path} and {matches[1].path}; "
                "set data.media_root to the right folder"
            )

        (match,) = matches
        if match.distance != EXACT_MATCH:
            objection = self._relocation.objection(match, field)
            if objection:
                raise UserError(f"{kind} {name} {objection}; mend the path, or set data.media_root to the right folder")
        return Path(match.path)

    @cached_property
    def _relocation(self) -> Relocation:
        """Where the data file's local media have moved to, worked out from all of its names on first use."""
        names = self._all_names()
        paths = (name for name in names if not name.text.startswith(_URL_SCHEMES) and not is_embedded(name.text))
        return Relocation(paths, self._folders)
