"""Finds the file that a row means by a media name."""

import base64
import binascii
import os
import re
from collections import defaultdict
from collections.abc import Callable
from functools import cached_property, lru_cache
from itertools import takewhile
from pathlib import Path
from urllib.parse import unquote

from opsd.data.names import IMAGE_SUFFIXES
from opsd.data.readers.folders import walk
from opsd.errors import UserError

_ABSOLUTE = re.compile(r"/|[A-Za-z]:/")
_MEDIA_FOLDER = re.compile(r"image|img|png|jpe?g|pic|photo|screen|video|frame|media", re.IGNORECASE)
_BASE64_IMAGE = re.compile(r"(/9j/|iVBORw0KGg|R0lGOD|UklGR)[A-Za-z0-9+/=\s]{40}[^.]*")  # as VLMEvalKit's tables have
_MOST_FILES = 5_000_000  # that a search will list
_COCO_PREFIXES = ("", "COCO_train2014_", "COCO_val2014_", "COCO_test2015_")


def is_embedded(name: str) -> bool:
    return name.startswith("data:") or bool(_BASE64_IMAGE.fullmatch(name))


class MediaLocator:
    def __init__(
        self, folder: Path, media_root: Path | None, fetch: Callable[[str], Path | str], top: Path | None = None
    ) -> None:
        """`folder` is the data file's, and `top` that of the data set which holds it. `fetch` is given each URL."""
        self._tops = [top, top.parent] if top and top != folder else []
        self._roots = [*([media_root.resolve()] if media_root else []), folder, folder.parent]
        self._fetch = fetch
        self._find = lru_cache(maxsize=4096)(self._find_file)

    def __call__(self, name: str | bytes, kind: str) -> Path | str | bytes:
        if isinstance(name, bytes):
            return name
        if name.startswith(("http://", "https://")):
            return self._fetch(name)
        if is_embedded(name):
            try:
                return base64.b64decode(name.rpartition(",")[2])
            except (binascii.Error, ValueError):
                raise UserError(f"an embedded {kind} is not valid base64") from None
        return self._find(name, kind)

    def _find_file(self, name: str, kind: str) -> Path:
        written = unquote(name.removeprefix("file://")) if name.startswith("file://") else name
        written = os.path.expanduser(written.replace("\\", "/"))  # noqa: PTH111 (it never raises)
        exists = os.path.exists if kind == "video" else os.path.isfile  # a video can be a folder of frames
        parts = written.split("/")
        absolute = _ABSOLUTE.match(written)
        # Another machine's path often ends as this machine's does.
        tails = ["/".join(parts[start:]) for start in range(1, len(parts) - 1)] if absolute else []
        for tail in (written, *tails):
            for root in self._roots + self._tops:
                if exists(root / tail):
                    return root / tail
        if absolute or len(parts) == 1:
            fits = self._search(parts) or (self._search_by_id(name) if kind == "image" else [])
            if len(fits) == 1:
                return fits[0]
            if fits:
                raise UserError(
                    f"{kind} {name} could be any of {len(fits)} files, such as {fits[0]} and {fits[1]}; "
                    "set data.media_root to the right folder"
                )
        raise UserError(
            f"{kind} {name:.300} does not exist in {self._roots[0]}; set data.media_root to where paths start"
        )

    def _search(self, parts: list[str]) -> list[Path]:
        """The files of that name whose folders agree furthest with `parts`."""

        def agreement(path: Path) -> int:
            return len(list(takewhile(bool, map(str.__eq__, reversed(path.parts), reversed(parts)))))

        found = sorted(Path(folder, parts[-1]) for folder in self._folders_by_name.get(parts[-1], ()))
        best = max(map(agreement, found), default=0)
        return list({path.resolve(): path for path in found if agreement(path) == best}.values())

    def _search_by_id(self, name: str) -> list[Path]:
        """An id lacks the file's ending, and COCO's files pad it with zeros."""
        padded = [f"{prefix}{name:0>12}" for prefix in _COCO_PREFIXES] if name.isdigit() else []
        stems = dict.fromkeys([name, *padded])
        return [path for stem in stems for suffix in IMAGE_SUFFIXES for path in self._search([stem + suffix])]

    @cached_property
    def _folders_by_name(self) -> dict[str, list[str]]:
        """Searches all of the first root. Its parent may be a whole disk, so there only media folders are searched."""
        trees = [self._roots[0]]
        if len(self._roots) == 2 and os.access(self._roots[1], os.R_OK):
            trees += [each for each in self._roots[1].iterdir() if _MEDIA_FOLDER.match(each.name) and each != trees[0]]
        folders: dict[str, list[str]] = defaultdict(list)
        count = 0
        for folder, names in walk(trees, skipped=(".",)):
            for name in names:
                folders[name].append(folder)
            if (count := count + len(names)) > _MOST_FILES:
                return {}  # a part of the tree could not show that a file is the only one
        return folders
