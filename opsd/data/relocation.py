"""Consistency checks for media that are not where their names say.

When a dataset is moved, its files move together. So a match for one name is trusted only if it agrees with where the
data file's other names are found. Otherwise a missing `train/0001.png` could silently become `val/0001.png`.
"""

import os
import re
from collections import defaultdict
from collections.abc import Iterable
from functools import cache
from itertools import combinations
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from opsd.data.media_search import FileMatch, MediaFolders, Parts
from opsd.data.readers.folders import differ_by_split, splits_named

_COCO_NAME = re.compile(r"(COCO_[a-z]+[0-9]{4}_)?[0-9]{12}\.\w+")  # these ids are unique across the splits


class MediaName(NamedTuple):
    """The name that a row gives one image or video."""

    text: str
    kind: str  # image or video
    field: str  # such as `teacher_images`


class _Scope(NamedTuple):
    """A set of media names that should have moved together: those that start with `folders`.

    Bare file names have no folders, so those of one `field` form a scope.
    """

    folders: Parts
    field: str = ""


class Relocation:
    """Where the media of one data file have moved to, against which a single match can be checked.

    It is worked out from all of the file's names, so the order in which rows are read does not change a verdict.
    """

    def __init__(self, names: Iterable[MediaName], folders: MediaFolders) -> None:
        """Look up every name, and record each scope's best match, contested files and ambiguous searches."""
        self._folders = folders
        self._is_other_folder = cache(self._check_other_folder)
        self._best_matches: dict[_Scope, FileMatch] = {}
        self._contested_files: dict[str, tuple[Parts, Parts]] = {}  # the files that two different names match

        first_names: dict[str, Parts] = {}  # for each file, the first name that matched it
        searched_folders: dict[_Scope, set[str]] = defaultdict(set)  # where a search found each scope's files
        for name in dict.fromkeys(names):
            for match in folders.find(name.text, name.kind):
                if self._is_in_other_folder(match):
                    continue
                self._record_if_best(match, name.field)

                if len(match.name_parts) > 1:
                    first_name = first_names.setdefault(match.path, match.name_parts)
                    if not _end_alike(first_name, match.name_parts):
                        self._contested_files[match.path] = (first_name, match.name_parts)

                folder, _, file_name = match.path.rpartition("/")
                if match.distance.is_searched and not _COCO_NAME.fullmatch(file_name):
                    searched_folders[_scope(match.name_parts[:-1], name.field)].add(folder)

        self._rival_folders: dict[_Scope, list[str]] = {}
        for scope, scope_folders in searched_folders.items():
            if self._are_rivals(scope, scope_folders):
                self._rival_folders[scope] = sorted(scope_folders)

    def objection(self, match: FileMatch, field: str) -> str | None:
        """Return why `match` may be another file than the one that its name means, or `None` if it can be trusted.

        The text continues an error message that begins with the name. `field` is the row's field that has the name.
        """
        refusal = f"does not exist, and {match.path} is not taken for it"

        # A name from the same folder has a closer match, so this file should be there too.
        for scope in _enclosing_scopes(match.name_parts, field):
            best_match = self._best_matches.get(scope)
            if best_match and best_match.distance < match.distance:
                other_name = PurePosixPath(*best_match.name_parts)
                place = "is where it says" if str(other_name) == best_match.path else f"is at {best_match.path}"
                return f"{refusal}, since this file's {other_name} {place}"

        if self._is_in_other_folder(match):
            return f"{refusal}, since that lies in `{Path(match.root).name}` and not in `{match.dropped_parts[-1]}`"

        if match.dropped_parts and match.path in self._contested_files:
            first_parts, second_parts = self._contested_files[match.path]
            first_name = PurePosixPath(*first_parts)
            second_name = PurePosixPath(*second_parts)
            return f"{refusal}, since that would stand for both {first_name} and {second_name}"

        rivals = self._rival_folders.get(_scope(match.name_parts[:-1], field))
        if rivals and match.distance.is_searched:
            return f"fits {match.path}, but this file's names fit both {rivals[0]} and {rivals[1]}"
        return None

    def _record_if_best(self, match: FileMatch, field: str) -> None:
        """Keep `match` as the best of its scope if it is the closest so far.

        Its scope is the names that start with the folders that it drops. A match that drops none speaks only for the
        names with the same first folder, since `crops/` need not lie beside `images/`.
        """
        parts = match.name_parts
        is_absolute = bool(parts) and parts[0].endswith(("/", ":"))
        through_first_folder = 2 if is_absolute else 1
        scope_length = min(max(match.distance.dropped, through_first_folder), len(parts) - 1)
        scope = _scope(parts[:scope_length], field)
        if scope not in self._best_matches or match.distance < self._best_matches[scope].distance:
            self._best_matches[scope] = match

    def _is_in_other_folder(self, match: FileMatch) -> bool:
        """Return whether a match's root is a different folder from the one that it replaces, and not just renamed."""
        dropped = match.distance.dropped
        if dropped < 2:  # at most the leading `/` was replaced
            return False
        return self._is_other_folder(match.root, match.name_parts[dropped - 1 : -1])

    def _check_other_folder(self, root: str, named_folders: Parts) -> bool:
        """Return whether the local folder `root` is another folder than `named_folders[0]`, which it would replace.

        `named_folders` are a media name's folders from the replaced one on. `root` counts as the same folder renamed,
        unless that path exists beside it, or the two names differ by their split, as `train` and `val` do. The user's
        `data.media_root` is always trusted.
        """
        folder = Path(root)
        if folder == self._folders.media_root or folder.name == named_folders[0]:
            return False
        named_path = folder.parent.joinpath(*named_folders)
        exists_beside_root = named_path != self._folders.folder and os.path.isdir(named_path)  # noqa: PTH112 (it never raises)
        return exists_beside_root or differ_by_split(named_folders[0], folder.name)

    def _are_rivals(self, scope: _Scope, folders: set[str]) -> bool:
        """Return whether it is suspicious that a search found the files of one scope spread over these `folders`.

        Names from one folder should be found in one folder. Bare names may be spread over the shards of a collection,
        unless the folders have a file name in common or belong to different splits.
        """
        if len(folders) < 2:
            return False
        if scope.folders or self._folders.share_a_name(folders):
            return True
        components = {component for folder in folders for component in folder.split("/")}
        split_names = [component for component in components if splits_named(component)]
        return any(differ_by_split(first, second) for first, second in combinations(split_names, 2))


def _scope(folders: Parts, field: str) -> _Scope:
    """Return the scope of the names that start with `folders`, or of the bare names in `field` if there are none."""
    return _Scope(folders) if folders else _Scope((), field)


def _enclosing_scopes(name_parts: Parts, field: str) -> list[_Scope]:
    """Return every scope that a media name belongs to: one for each of its parent folders, outermost first."""
    if len(name_parts) < 2:
        return [_Scope((), field)]
    return [_Scope(name_parts[:length]) for length in range(1, len(name_parts))]


def _end_alike(first: Parts, second: Parts) -> bool:
    """Return whether one path is an ending of the other, as `images/1.png` is of `/mnt/images/1.png`."""
    length = min(len(first), len(second))
    return first[-length:] == second[-length:]
