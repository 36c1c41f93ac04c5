"""Discovery of the data files in a folder or behind a glob pattern, and of the split that each belongs to."""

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

DELIMITED_SUFFIXES = (".csv", ".tsv", ".tab")
JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
DATA_SUFFIXES = (*DELIMITED_SUFFIXES, *JSON_SUFFIXES, ".parquet", ".arrow", ".xlsx", ".xlsm", ".xls", ".ods")
COMPRESSED_SUFFIXES = (".gz", ".bz2", ".xz", ".zst", ".zip")
_MEDIA_SUFFIXES = IMAGE_SUFFIXES + VIDEO_SUFFIXES + AUDIO_SUFFIXES

# The words by which the `datasets` library recognises each split in a name.
_SPLIT_WORDS = {
    "train": "train|training",
    "validation": "validation|valid|dev|val",
    "test": "test|testing|eval|evaluation",
}
# The name of a shard, such as `train-00000-of-00004`. Its split can have any name.
_SHARD = re.compile(r"(\w+(?:\.\w+)*)-[0-9]{5}-of-[0-9]{5}")
# The start of the name of a file that holds no rows: hidden files, Excel's lock files, and documentation.
_NOT_DATA = re.compile(r"\.|__|~\$|(readme|licen[cs]e|dataset_infos?\.json$|thumbs\.db$)", re.IGNORECASE)


def format_suffix(path: Path) -> str:
    """Return the lower-case suffix that gives a file's format: `.csv` for both rows.csv and rows.csv.gz."""
    if path.suffix.lower() in COMPRESSED_SUFFIXES:
        path = path.with_suffix("")
    return path.suffix.lower()


def files_matching(pattern: Path, source: SourceSettings, setting: str) -> list[Path]:
    """Return the files that match a glob pattern, in sorted order, or only those of `source.split` if it is set."""
    matches = glob.glob(str(pattern), recursive=True)  # noqa: PTH207 (it takes absolute patterns)
    paths = [Path(match) for match in sorted(matches)]
    files = [path for path in paths if path.is_file() and not path.name.startswith("~$")]  # Excel's lock files
    if not files:
        raise UserError(f"{setting}: no file matches {source.path}.")
    if not source.split:
        return files
    common_folder = Path(os.path.commonpath([path.absolute().parent for path in files]))
    return _files_of_split(files, common_folder, source, setting)


def walk(trees: Sequence[Path], skipped: tuple[str, ...]) -> Iterator[tuple[str, list[str]]]:
    """Yield each folder in the directory `trees` with the names of its files.

    Symbolic links are followed, but no folder is visited twice. Subfolders whose names start with one of `skipped` are
    left out.
    """
    visited = set()
    for tree in trees:
        for folder, subfolders, file_names in os.walk(tree, followlinks=True):
            real_path = os.path.realpath(folder)
            if real_path in visited:
                subfolders.clear()
                continue
            visited.add(real_path)
            subfolders[:] = sorted(name for name in subfolders if not name.startswith(skipped))
            yield folder, file_names


def files_in(folder: Path, source: SourceSettings, setting: str) -> list[Path]:
    """Return the data files under `folder` that belong to the source's split, in sorted order.

    Media, hidden files and documentation are ignored. Any other file of no known format draws a warning.
    """
    data_files: list[Path] = []
    unknown_files: list[Path] = []
    for parent, names in walk([folder], skipped=(".", "__")):
        for name in names:
            if _NOT_DATA.match(name) or name.lower().endswith(_MEDIA_SUFFIXES):
                continue
            if format_suffix(Path(name)) in DATA_SUFFIXES:
                data_files.append(Path(parent, name))
            else:
                unknown_files.append(Path(parent, name))

    if unknown_files:
        names = sorted(str(path.relative_to(folder)) for path in unknown_files)
        log.warning(f"{folder}: {len(names)} file(s) are of no data format, and are not read: {', '.join(names[:5])}.")
    if not data_files:
        raise UserError(f"{setting}: {folder} holds no JSON, CSV, Parquet or Excel file.")
    return _files_of_split(sorted(data_files, key=str), folder, source, setting)


def choose_split(splits: Collection[str], source: SourceSettings, setting: str) -> str:
    """Return which of a dataset's `splits` to read, or raise a `UserError` if that is unclear.

    `source.split` decides, where `dev` also finds `validation`, and so on. Without it, `data.eval` gets the validation
    or test split, any other `setting` the training split, and failing that the only one.
    """
    if source.split:
        preferred = [source.split, *splits_named(source.split)]
    elif setting == "data.eval":
        preferred = ["validation", "val", "test"]
    else:
        preferred = ["train"]

    for name in preferred:
        if name in splits:
            return name
    if len(splits) == 1 and not source.split:
        return next(iter(splits))
    raise UserError(f"{setting}: {source.path} has the splits {', '.join(splits)}. Name one of them with `split`.")


def _files_of_split(files: Sequence[Path], top: Path, source: SourceSettings, setting: str) -> list[Path]:
    """Return those of `files` that belong to the source's split, judging by their paths below the folder `top`.

    If no path names a split, all are training files. If only some do, a `UserError` is raised.
    """
    split_by_file = {path: _split_of(path.absolute().relative_to(top.absolute()), setting) for path in files}
    with_split = [path for path in files if split_by_file[path]]
    without_split = [path for path in files if not split_by_file[path]]
    if with_split and without_split:
        raise UserError(
            f"{setting}: {with_split[0]} names the split {split_by_file[with_split[0]]}, and {without_split[0]} "
            "names none. Give the files that you mean, as a list or as a pattern such as train*.jsonl."
        )

    splits = dict.fromkeys(split or "train" for split in split_by_file.values())
    chosen_split = choose_split(splits, source, setting)
    return [path for path in files if (split_by_file[path] or "train") == chosen_split]


def _split_of(path: Path, setting: str) -> str | None:
    """Return the split that a file's relative path names, or `None`. A folder's name outranks the file's."""
    shard = _SHARD.match(path.name)
    if shard and path.parent.name == "data":
        return shard[1]
    for part in path.parts:
        splits = splits_named(part)
        if len(splits) > 1:
            raise UserError(f"{setting}: {path} may be of the split {splits[0]} or {splits[1]}. Give files by name.")
        if splits:
            return splits[0]
    return None


def splits_named(name: str) -> list[str]:
    """Return the standard splits that a file or folder name mentions, such as `validation` for `val2017`."""
    return [split for split, words in _SPLIT_WORDS.items() if re.search(_whole_words(words), name.lower())]


def differ_by_split(first: str, second: str) -> bool:
    """Return whether two folder names differ only in the split that they name, as `train2017` and `val2017` do."""
    any_split = _whole_words("|".join(_SPLIT_WORDS.values()))
    is_same_otherwise = re.split(any_split, first.lower()) == re.split(any_split, second.lower())
    return is_same_otherwise and splits_named(first) != splits_named(second)


def _whole_words(words: str) -> str:
    """Return a pattern that matches the alternatives in `words` only where no letter adjoins them."""
    return f"(?<![a-z])(?:{words})(?![a-z])"
