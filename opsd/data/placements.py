"""Finds where one media name could lie on this machine. `relocation` holds that against the rest of its file."""

# Paths are strings here, for the reason that `Placement` gives.
# ruff: noqa: PTH111, PTH118
import os
import re
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from opsd.data.names import IMAGE_SUFFIXES, VIDEO_SUFFIXES
from opsd.data.readers.folders import walk

_ABSOLUTE = re.compile(r"/|[A-Za-z]:/")
_MEDIA_FOLDER = re.compile(r"image|img|png|jpe?g|pic|photo|screen|video|frame|media", re.IGNORECASE)
_MOST_FILES = 5_000_000  # that a search will list
_COCO_PREFIXES = ("", "COCO_train2014_", "COCO_val2014_", "COCO_test2015_")

Parts = tuple[str, ...]


class Rank(NamedTuple):
    """How far a placement is from the name as it is written. The lowest is preferred."""

    is_searched: bool
    dropped: int  # the number of the name's leading parts that were left out
    root: int  # the position of its folder among those that are tried


AS_WRITTEN = Rank(is_searched=False, dropped=0, root=0)


@dataclass(frozen=True)
class Placement:
    """A file that a name fits once its leading parts are replaced by `root`.

    Its paths are strings, since making a `Path` for each of a large file's names takes longer than finding them.
    """

    written: Parts
    root: str
    path: str
    rank: Rank

    @property
    def dropped(self) -> Parts:
        return self.written[: self.rank.dropped]


class MediaFolders:
    """The folders in which the media of one folder's data files may lie."""

    def __init__(self, folder: Path, media_root: Path | None, top: Path | None = None) -> None:
        """`folder` is the data files', and `top` that of the data set which holds it."""
        self.folder = folder
        self.media_root = media_root.resolve() if media_root else None
        self.first = self.media_root or folder
        roots = [self.first, folder, folder.parent]
        if top and top != folder:
            roots += [top, top.parent]
        self._roots = list(dict.fromkeys(map(str, roots)))
        self.placements = lru_cache(maxsize=4096)(self._placements)

    def share_a_name(self, folders: set[str]) -> bool:
        """Return whether two of the searched `folders` hold media of the same name."""
        return any(
            len(folders.intersection(holders)) > 1 and name.lower().endswith(IMAGE_SUFFIXES + VIDEO_SUFFIXES)
            for name, holders in self._folders_by_name.items()
        )

    def _placements(self, name: str, kind: str) -> list[Placement]:
        """Return the best placement of a name. A search can find several that are equally good."""
        written = unquote(name.removeprefix("file://")) if name.startswith("file://") else name
        written = os.path.expanduser(written.replace("\\", "/"))
        exists = os.path.exists if kind == "video" else os.path.isfile  # a video can be a folder of frames
        parts = _parts_of(written)
        is_absolute = bool(_ABSOLUTE.match(written))
        # Another machine's path often ends as this machine's does.
        cuts = range(1, len(parts) - 1) if is_absolute else ()
        for dropped in (0, *cuts):
            for position, root in enumerate(self._roots):
                path = os.path.join(root, *parts[dropped:])
                if exists(path):
                    return [Placement(parts, root, path, Rank(False, dropped, position))]
        if not parts or ("/" in written and not is_absolute):
            return []
        found = self._search(parts)
        if not found and kind == "image":
            found = self._search_by_id(name)
        return [_searched(parts, path) for path in found]

    def _search(self, parts: Parts) -> list[str]:
        """Return the files of that name whose folders agree furthest with `parts`."""
        found = sorted(os.path.join(folder, parts[-1]) for folder in self._folders_by_name.get(parts[-1], ()))
        if len(found) < 2:
            return found
        best = max(_agreement(parts, path) for path in found)
        return list({os.path.realpath(path): path for path in found if _agreement(parts, path) == best}.values())

    def _search_by_id(self, name: str) -> list[str]:
        """Search for an id, which lacks the file's ending. COCO's files pad it with zeros."""
        padded = [f"{prefix}{name:0>12}" for prefix in _COCO_PREFIXES] if name.isdigit() else []
        stems = dict.fromkeys([name, *padded])
        return [path for stem in stems for suffix in IMAGE_SUFFIXES for path in self._search((stem + suffix,))]

    @cached_property
    def _folders_by_name(self) -> dict[str, list[str]]:
        """List all of the first folder. Its parent may be a whole disk, so there only media folders are listed."""
        trees = [self.first]
        parent = self.folder.parent
        if self.media_root is None and os.access(parent, os.R_OK):
            trees += sorted(path for path in parent.iterdir() if _MEDIA_FOLDER.match(path.name) and path != self.first)
        folders: dict[str, list[str]] = defaultdict(list)
        count = 0
        for folder, names in walk(trees, skipped=(".",)):
            for name in names:
                folders[name].append(folder)
            count += len(names)
            if count > _MOST_FILES:
                return {}  # a part of the tree could not show that a file is the only one
        return folders


def _parts_of(written: str) -> Parts:
    parts = tuple(part for part in written.split("/") if part not in ("", "."))
    return ("/", *parts) if written.startswith("/") else parts


def _agreement(parts: Parts, path: str) -> int:
    """Count the trailing parts that a name and a path have in common."""
    return len(list(takewhile(bool, map(str.__eq__, reversed(path.split("/")), reversed(parts)))))


def _searched(parts: Parts, path: str) -> Placement:
    kept = max(1, _agreement(parts, path))  # an id stands for the whole of its file's name
    return Placement(parts, path.rsplit("/", kept)[0], path, Rank(True, len(parts) - kept, 0))
