"""The search for the local files that one media name could refer to, even if it was written on another machine.

`relocation.py` then checks a match against the other names in the same data file.
"""

# Paths are strings here, since making a `Path` for each name of a large data file takes longer than finding the files.
# ruff: noqa: PTH111, PTH118
import os
import re
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from opsd.data.names import IMAGE_SUFFIXES, VIDEO_SUFFIXES
from opsd.data.readers.folders import walk

_ABSOLUTE = re.compile(r"/|[A-Za-z]:/")  # also on Windows
_MEDIA_FOLDER = re.compile(r"image|img|png|jpe?g|pic|photo|screen|video|frame|media", re.IGNORECASE)
_MAX_LISTED_FILES = 5_000_000
_COCO_PREFIXES = ("", "COCO_train2014_", "COCO_val2014_", "COCO_test2015_")

Parts = tuple[str, ...]  # the components of a path


class MatchDistance(NamedTuple):
    """How far a file is from where its name says. Distances compare as tuples, and the lowest is the best."""

    is_searched: bool  # whether it was found only by searching subfolders for its file name
    dropped: int  # how many of the name's leading components were left out
    root_index: int  # the position of its root among the folders that are tried


EXACT_MATCH = MatchDistance(is_searched=False, dropped=0, root_index=0)


@dataclass(frozen=True)
class FileMatch:
    """A file that a media name refers to once the name's leading components, if any, are replaced by `root`."""

    name_parts: Parts  # the name as the row has it
    root: str
    path: str  # the file that was found
    distance: MatchDistance

    @property
    def dropped_parts(self) -> Parts:
        """The name's leading components that `root` replaces."""
        return self.name_parts[: self.distance.dropped]


class MediaFolders:
    """The folders in which to look for the media of the data files in one folder.

    Args:
        folder: The folder of the data files.
        media_root: `data.media_root`, if it is set.
        dataset_folder: The folder that the source names, if it names one. `folder` may be nested in it.

    Attributes:
        primary: The folder that is tried first, and searched in full: `media_root`, or else `folder`.
        find: A cached version of `_find`.
    """

    def __init__(self, folder: Path, media_root: Path | None, dataset_folder: Path | None = None) -> None:
        self.folder = folder
        self.media_root = media_root.resolve() if media_root else None
        self.primary = self.media_root or folder
        roots = [self.primary, folder, folder.parent]
        if dataset_folder and dataset_folder != folder:
            roots += [dataset_folder, dataset_folder.parent]
        self._roots = list(dict.fromkeys(str(root) for root in roots))
        self.find = lru_cache(maxsize=4096)(self._find)

    def share_a_name(self, folders: set[str]) -> bool:
        """Return whether two of `folders` contain an image or a video with the same file name."""
        for name, folders_with_name in self._folders_by_name.items():
            is_shared = len(folders.intersection(folders_with_name)) > 1
            if is_shared and name.lower().endswith(IMAGE_SUFFIXES + VIDEO_SUFFIXES):
                return True
        return False

    def _find(self, name: str, kind: str) -> list[FileMatch]:
        """Return the local files that best match the name of an image or a video, as `kind` says.

        The name is tried under each root. If it is absolute, so are ever shorter endings of it, since another machine's
        path often ends as this machine's does. Last, an absolute or bare name is searched for in subfolders, which
        alone can give several matches.
        """
        text = unquote(name.removeprefix("file://")) if name.startswith("file://") else name
        text = os.path.expanduser(text.replace("\\", "/"))
        name_parts = _split_path(text)
        is_absolute = bool(_ABSOLUTE.match(text))

        exists = os.path.exists if kind == "video" else os.path.isfile  # a video can be a folder of frames
        shortenings = range(1, len(name_parts) - 1) if is_absolute else ()
        for dropped in (0, *shortenings):
            for root_index, root in enumerate(self._roots):
                path = os.path.join(root, *name_parts[dropped:])
                if exists(path):
                    return [FileMatch(name_parts, root, path, MatchDistance(False, dropped, root_index))]

        is_relative_path = "/" in text and not is_absolute
        if not name_parts or is_relative_path:
            return []
        paths = self._search(name_parts)
        if not paths and kind == "image":
            paths = self._search_by_id(name)
        return [_searched_match(name_parts, path) for path in paths]

    def _search(self, name_parts: Parts) -> list[str]:
        """Return the files that have this path's file name, keeping those whose folders agree with it furthest.

        Links to the same file count once.
        """
        file_name = name_parts[-1]
        paths = sorted(os.path.join(folder, file_name) for folder in self._folders_by_name.get(file_name, ()))
        if len(paths) < 2:
            return paths
        longest_ending = max(_common_ending_length(name_parts, path) for path in paths)
        best_paths = [path for path in paths if _common_ending_length(name_parts, path) == longest_ending]
        paths_by_target = {os.path.realpath(path): path for path in best_paths}
        return list(paths_by_target.values())

    def _search_by_id(self, image_id: str) -> list[str]:
        """Return the image files that are named by an id plus any suffix, also in COCO's zero-padded forms."""
        stems = [image_id]
        if image_id.isdigit():
            stems += [f"{prefix}{image_id:0>12}" for prefix in _COCO_PREFIXES]
        paths = []
        for stem in dict.fromkeys(stems):
            for suffix in IMAGE_SUFFIXES:
                paths += self._search((stem + suffix,))
        return paths

    @cached_property
    def _folders_by_name(self) -> dict[str, list[str]]:
        """An index from each file name to the folders that contain such a file, built for the first search.

        It covers everything under the primary folder. Without a `media_root` it also covers the data folder's siblings,
        but only those named like media folders, since their parent may be a whole disk.
        """
        trees = [self.primary]
        parent = self.folder.parent
        if self.media_root is None and os.access(parent, os.R_OK):
            siblings = [path for path in parent.iterdir() if path != self.primary]
            trees += sorted(path for path in siblings if _MEDIA_FOLDER.match(path.name))

        folders_by_name: dict[str, list[str]] = defaultdict(list)
        file_count = 0
        for folder, names in walk(trees, skipped=(".",)):
            for name in names:
                folders_by_name[name].append(folder)
            file_count += len(names)
            if file_count > _MAX_LISTED_FILES:
                return {}  # a partial index could not show that a match is the only one
        return folders_by_name


def _split_path(path: str) -> Parts:
    """Split a path into its components, without empty ones and `.`. An absolute path's first component is `/`."""
    parts = tuple(part for part in path.split("/") if part not in ("", "."))
    return ("/", *parts) if path.startswith("/") else parts


def _common_ending_length(name_parts: Parts, path: str) -> int:
    """Count the trailing components that a media name and a file's path have in common."""
    length = 0
    for name_part, path_part in zip(reversed(name_parts), reversed(path.split("/")), strict=False):
        if name_part != path_part:
            break
        length += 1
    return length


def _searched_match(name_parts: Parts, path: str) -> FileMatch:
    """Describe a file that a search found for a name. Its root is the part of `path` before their common ending."""
    # An id differs from its file's name, but still stands for that one component.
    ending_length = max(1, _common_ending_length(name_parts, path))
    root = path.rsplit("/", ending_length)[0]
    distance = MatchDistance(is_searched=True, dropped=len(name_parts) - ending_length, root_index=0)
    return FileMatch(name_parts, root, path, distance)
