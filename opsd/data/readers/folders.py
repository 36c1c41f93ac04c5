"""Which files of a folder hold its rows, and which split each belongs to."""

import glob
import logging
import os
import re
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from opsd.config import SourceSettings
from opsd.data.names import AUDIO_SUFFIXES, IMAGE_SUFFIXES, VIDEO_SUFFIXES
from opsd.errors import UserError

log = logging.getLogger(__name__)

DELIMITED, JSON = (".csv", ".tsv", ".tab"), (".json", ".jsonl", ".ndjson")
DATA_SUFFIXES = (*DELIMITED, *JSON, ".parquet", ".arrow", ".xlsx", ".xlsm", ".xls", ".ods")
COMPRESSED_SUFFIXES = (".gz", ".bz2", ".xz", ".zst", ".zip")

# The words by which `datasets` knows a split, and its shards, whose split may have any name.
_SPLITS = {"train": "train|training", "validation": "validation|valid|dev|val", "test": "test|testing|eval|evaluation"}
_SHARD = re.compile(r"(\w+(?:\.\w+)*)-[0-9]{5}-of-[0-9]{5}")
_NO_ROWS = re.compile(r"\.|__|~\$|(readme|licen[cs]e|dataset_infos?\.json$|thumbs\.db$)", re.IGNORECASE)


def format_suffix(path: Path) -> str:
    """`.csv`, for rows.csv and for rows.csv.gz."""
    return (path.with_suffix("") if path.suffix.lower() in COMPRESSED_SUFFIXES else path).suffix.lower()


def files_matching(pattern: Path, source: SourceSettings, setting: str) -> list[Path]:
    """All of them, unless `split` chooses among them."""
    found = map(Path, sorted(glob.glob(str(pattern), recursive=True)))  # noqa: PTH207 (it takes absolute patterns)
    files = [path for path in found if path.is_file() and not path.name.startswith("~$")]
    if not files:
        raise UserError(f"{setting}: no file matches {source.path}.")
    top = Path(os.path.commonpath([path.absolute().parent for path in files]))
    return _of_split(files, top, source, setting) if source.split else files


def walk(trees: Sequence[Path], skipped: tuple[str, ...]) -> Iterator[tuple[str, list[str]]]:
    """Each folder once, through links too, with its files. Folders whose names begin with `skipped` are left out."""
    seen = set()
    for tree in trees:
        for folder, children, names in os.walk(tree, followlinks=True):
            is_new = (real := os.path.realpath(folder)) not in seen
            children[:] = sorted(child for child in children if is_new and not child.startswith(skipped))
            seen.add(real)
            if is_new:
                yield folder, names


def files_in(folder: Path, source: SourceSettings, setting: str) -> list[Path]:
    files: list[Path] = []
    others: list[Path] = []
    for parent, names in walk([folder], skipped=(".", "__")):
        for name in names:
            if not _NO_ROWS.match(name) and not name.lower().endswith(IMAGE_SUFFIXES + VIDEO_SUFFIXES + AUDIO_SUFFIXES):
                (files if format_suffix(Path(name)) in DATA_SUFFIXES else others).append(Path(parent, name))
    if others:
        names = sorted(str(path.relative_to(folder)) for path in others)
        log.warning(f"{folder}: {len(names)} file(s) are of no data format, and are not read: {', '.join(names[:5])}.")
    if not files:
        raise UserError(f"{setting}: {folder} holds no JSON, CSV, Parquet or Excel file.")
    return _of_split(sorted(files, key=str), folder, source, setting)


def choose_split(splits: Collection[str], source: SourceSettings, setting: str) -> str:
    usual = ["validation", "val", "test"] if setting == "data.eval" else ["train"]
    for name in [source.split, *splits_named(source.split)] if source.split else usual:
        if name in splits:
            return name
    if len(splits) == 1 and not source.split:
        return next(iter(splits))
    raise UserError(f"{setting}: {source.path} has the splits {', '.join(splits)}. Name one of them with `split`.")


def _of_split(files: Sequence[Path], top: Path, source: SourceSettings, setting: str) -> list[Path]:
    splits = {path: _split_of(path.absolute().relative_to(top.absolute()), setting) for path in files}
    named, unnamed = [path for path in files if splits[path]], [path for path in files if not splits[path]]
    if named and unnamed:
        raise UserError(
            f"{setting}: {named[0]} names the split {splits[named[0]]}, and {unnamed[0]} names none. "
            "Give the files that you mean, as a list or as a pattern such as train*.jsonl."
        )
    chosen = choose_split(dict.fromkeys(split or "train" for split in splits.values()), source, setting)
    return [path for path in files if (splits[path] or "train") == chosen]


def _split_of(path: Path, setting: str) -> str | None:
    """A folder's name comes before the file's."""
    if path.parent.name == "data" and (shard := _SHARD.match(path.name)):
        return shard[1]
    for part in path.parts:
        if len(splits := splits_named(part)) > 1:
            raise UserError(f"{setting}: {path} may be of the split {splits[0]} or {splits[1]}. Give files by name.")
        if splits:
            return splits[0]
    return None


def splits_named(name: str) -> list[str]:
    return [split for split, words in _SPLITS.items() if re.search(_whole_words(words), name.lower())]


def differ_by_split(first: str, second: str) -> bool:
    """Return whether two folders' names are those of two splits of one set, as `train2017` and `val2017` are."""
    any_split = _whole_words("|".join(_SPLITS.values()))
    is_one_set = re.split(any_split, first.lower()) == re.split(any_split, second.lower())
    return is_one_set and splits_named(first) != splits_named(second)


def _whole_words(words: str) -> str:
    return f"(?<![a-z])(?:{words})(?![a-z])"
