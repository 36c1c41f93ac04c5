"""Holds all of a data file's media to one rule of relocation, so that no missing file is replaced by a namesake."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable
from functools import cache
from itertools import combinations
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from opsd.data.placements import MediaFolders, Parts, Placement
from opsd.data.readers.folders import differ_by_split, splits_named

_COCO_NAME = re.compile(r"(COCO_[a-z]+[0-9]{4}_)?[0-9]{12}\.\w+")  # these ids are unique across the splits


class MediaName(NamedTuple):
    text: str
    kind: str  # image or video
    field: str  # such as `teacher_images`


class _Scope(NamedTuple):
    """The names that start with `folders`. Bare names have none, and are told apart by their field."""

    folders: Parts
    field: str = ""


class Relocation:
    """Where a file's media lie. It is decided from all of the file's names, so no order of reading changes it."""

    def __init__(self, names: Iterable[MediaName], folders: MediaFolders) -> None:
        self._folders = folders
        self._stands_for_another = cache(self._judge_stand_in)
        self._rules: dict[_Scope, Placement] = {}  # the best placement that any name of a scope has
        self._claims: dict[str, tuple[Parts, Parts]] = {}  # files that two different names fit
        first_claims: dict[str, Parts] = {}
        searched: dict[_Scope, set[str]] = defaultdict(set)
        for name in dict.fromkeys(names):
            for placement in folders.placements(name.text, name.kind):
                if self._is_in_another_folder(placement):
                    continue
                self._note_rule(placement, name.field)
                if len(placement.written) > 1:
                    earlier = first_claims.setdefault(placement.path, placement.written)
                    if not _end_alike(earlier, placement.written):
                        self._claims[placement.path] = (earlier, placement.written)
                folder, _, file_name = placement.path.rpartition("/")
                if placement.rank.is_searched and not _COCO_NAME.fullmatch(file_name):
                    searched[_scope(placement.written[:-1], name.field)].add(folder)
        self._rivals = {scope: sorted(found) for scope, found in searched.items() if self._are_rivals(scope, found)}

    def objection(self, placement: Placement, field: str) -> str | None:
        """Say why `placement` cannot be trusted, in words that follow the name. None if it can."""
        missing = f"does not exist, and {placement.path} is not taken for it"
        for scope in _scopes_around(placement.written, field):
            rule = self._rules.get(scope)
            if rule and rule.rank < placement.rank:
                written = PurePosixPath(*rule.written)
                place = "is where it says" if str(written) == rule.path else f"is at {rule.path}"
                return f"{missing}, since this file's {written} {place}"
        if self._is_in_another_folder(placement):
            return f"{missing}, since that lies in `{Path(placement.root).name}` and not in `{placement.dropped[-1]}`"
        if placement.dropped and placement.path in self._claims:
            first, second = (PurePosixPath(*parts) for parts in self._claims[placement.path])
            return f"{missing}, since that would stand for both {first} and {second}"
        rivals = self._rivals.get(_scope(placement.written[:-1], field))
        if rivals and placement.rank.is_searched:
            return f"fits {placement.path}, but this file's names fit both {rivals[0]} and {rivals[1]}"
        return None

    def _note_rule(self, placement: Placement, field: str) -> None:
        written = placement.written
        # A rule that drops no folder speaks only for the name's first one: `crops/` need not lie beside `images/`.
        anchor = 1 if written and written[0].endswith(("/", ":")) else 0
        length = min(max(placement.rank.dropped, anchor + 1), len(written) - 1)
        scope = _scope(written[:length], field)
        if scope not in self._rules or placement.rank < self._rules[scope].rank:
            self._rules[scope] = placement

    def _is_in_another_folder(self, placement: Placement) -> bool:
        """Return whether the folder that stands in for the name's is another one, and not the same renamed."""
        if placement.rank.dropped < 2:
            return False
        return self._stands_for_another(placement.root, placement.written[placement.rank.dropped - 1 : -1])

    def _judge_stand_in(self, root: str, written_folders: Parts) -> bool:
        """`root` takes the place of the first of `written_folders`."""
        folder = Path(root)
        if folder == self._folders.media_root or folder.name == written_folders[0]:
            return False
        namesake = folder.parent.joinpath(*written_folders)
        is_beside_it = namesake != self._folders.folder and os.path.isdir(namesake)  # noqa: PTH112 (it never raises)
        return is_beside_it or differ_by_split(written_folders[0], folder.name)

    def _are_rivals(self, scope: _Scope, found: set[str]) -> bool:
        """Return whether a name's being in only one of these folders may be an accident.

        Bare names may be spread over the shards of one collection, which have no name in common.
        """
        if len(found) < 2:
            return False
        if scope.folders or self._folders.share_a_name(found):
            return True
        folder_names = {part for folder in found for part in folder.split("/") if splits_named(part)}
        return any(differ_by_split(first, second) for first, second in combinations(folder_names, 2))


def _scope(folders: Parts, field: str) -> _Scope:
    return _Scope(folders) if folders else _Scope((), field)


def _scopes_around(written: Parts, field: str) -> list[_Scope]:
    return [_Scope(written[:length]) for length in range(1, len(written))] or [_Scope((), field)]


def _end_alike(first: Parts, second: Parts) -> bool:
    """Return whether one name is the other's ending, as `images/1.png` is of `/mnt/images/1.png`."""
    length = min(len(first), len(second))
    return first[-length:] == second[-length:]
