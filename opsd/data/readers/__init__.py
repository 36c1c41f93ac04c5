"""Readers that open files and datasets as numbered rows, which stay on disk until they are asked for.

A row is a dictionary of columns. What the columns mean is decided later, in `opsd/data/layouts.py`. Start with
`open_rows` below, which chooses a reader for each file.

- `folders.py` finds a folder's data files and their splits, and `compressed.py` unpacks them.
- `json_text.py` (on top of `json_stream.py`), `delimited.py` and `workbook.py` read JSON, CSV and Excel. `spool.py`
  keeps their rows in a temporary file for random access.
- `arrow.py` reads Parquet files and Hugging Face datasets, and `listed.py` a Python list of rows.
"""

import json
import re
from bisect import bisect_right
from collections.abc import Collection, Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any, Protocol, TextIO

from opsd.config import SourceSettings
from opsd.data.readers.compressed import unpacked
from opsd.data.readers.delimited import delimited_rows, find_header
from opsd.data.readers.folders import (
    DATA_SUFFIXES,
    DELIMITED_SUFFIXES,
    JSON_SUFFIXES,
    files_in,
    files_matching,
    format_suffix,
)
from opsd.data.readers.json_text import json_rows
from opsd.data.readers.listed import ListedRows
from opsd.data.readers.spool import Spool, SpooledRows
from opsd.errors import UserError

_WORKBOOK_SUFFIXES = (".xlsx", ".xlsm")
# What to tell the user about a file that begins with these bytes.
_UNREADABLE_FORMATS = {
    b"PK\x03\x04": "a workbook or archive of another kind than its name says; save it as .xlsx or CSV",
    b"\xd0\xcf\x11\xe0": "an old or password-protected workbook; save it as a plain .xlsx, or as CSV",
    b"\x1f\x8b": "compressed; end its name in .gz",
}


class DataFile(Protocol):
    """Random access to the rows of one file, dataset or list.

    Attributes:
        folder: The folder at which relative media paths start.
        is_table: Whether every value is text, as in CSV.
        is_columnar: Whether each mapping in a column is padded with the keys of all the others, as in Parquet.
        has_semicolons: Whether cells are separated by semicolons, as they are where a comma marks decimals.
    """

    folder: Path
    is_table: bool
    is_columnar: bool
    has_semicolons: bool

    def __hash__(self) -> int: ...

    def __len__(self) -> int: ...

    def __getitem__(self, index: int) -> dict[str, Any]:
        """Return the columns of a row, or raise a `UserError` if it is malformed."""

    def origin(self, index: int) -> str:
        """Return where a row is, such as `rows.jsonl, line 3`, for error messages."""


class SourceRows:
    """The rows of all of a source's files, numbered as one sequence.

    Attributes:
        files: The files, in order.
        folder: The folder that the source names, if it names a folder of data files.
    """

    def __init__(self, files: Sequence[DataFile], folder: Path | None = None) -> None:
        self.files = files
        self.folder = folder
        # The index of each file's first row, and then the total.
        self._starts = [0, *accumulate(len(file) for file in files)]

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int) -> dict[str, Any]:
        file, index_in_file = self._locate(index)
        return file[index_in_file]

    def origin(self, index: int) -> str:
        """Return where a row is, such as `rows.jsonl, line 3`, for error messages."""
        file, index_in_file = self._locate(index)
        return file.origin(index_in_file)

    def file_of(self, index: int) -> DataFile:
        """Return the file that contains the row at `index`."""
        file, _ = self._locate(index)
        return file

    def _locate(self, index: int) -> tuple[DataFile, int]:
        """Return the file that contains the row at `index`, and the row's index within that file."""
        file_index = bisect_right(self._starts, index) - 1
        return self.files[file_index], index - self._starts[file_index]


def open_rows(source: SourceSettings, setting: str, prompt_keys: Collection[str], dataset: Any = None) -> SourceRows:
    """Open a data source as a sequence of rows.

    Args:
        source: The file, folder, glob pattern or Hub dataset, and how to read it.
        setting: The setting that names the source, such as `data.train`. Errors cite it, and it decides the default
            split.
        prompt_keys: The column names that may hold a prompt. They distinguish a table's header from a title above it,
            and a JSON row from an object that wraps the rows.
        dataset: The `datasets` object or list of rows that `source.path` stands for, if one was passed from Python.

    Raises:
        UserError: If the source cannot be read, or has no rows.
    """
    path = Path(source.path).expanduser()
    try:
        if not path.exists():  # it may be written as on Windows
            path = Path(source.path.replace("\\", "/")).expanduser()
        if dataset is None:
            rows = _open_path(path, source, setting, prompt_keys)
        else:
            rows = _open_object(dataset, source, setting)
    except OSError as error:
        filename = error.filename or source.path
        cause = error.strerror or error
        raise UserError(f"{setting}: cannot read {filename}: {cause}.") from None
    if not len(rows):
        raise UserError(f"{setting}: {path} has no rows.")
    return rows


def _open_object(dataset: Any, source: SourceSettings, setting: str) -> SourceRows:
    """Wrap a list of rows or a `datasets` object from Python. Its media paths start at the working directory."""
    if isinstance(dataset, Sequence):
        if source.split or source.subset:
            raise UserError(f"{setting}: a list of rows has no parts, so leave out `split` and `subset`.")
        return SourceRows([ListedRows(dataset, source.path, Path.cwd())])

    from opsd.data.readers.arrow import dataset_rows

    return SourceRows([dataset_rows(dataset, Path.cwd(), source, setting)])


def _open_path(path: Path, source: SourceSettings, setting: str, prompt_keys: Collection[str]) -> SourceRows:
    """Open the rows at `path`: a Hub name, a saved dataset, a folder of data files, a glob pattern or one file."""
    # `datasets` is slow to import, so `arrow` is imported where it is needed.
    if _is_hub_name(path) or _is_saved_dataset(path):
        from opsd.data.readers.arrow import open_dataset

        return SourceRows([open_dataset(path, source, setting)])

    sheet = source.subset
    if _declares_its_files(path):
        from opsd.data.readers.arrow import declared_files

        file_paths = declared_files(path, source, setting)
        sheet = None  # here `subset` has chosen a configuration
    elif path.is_dir():
        file_paths = files_in(path, source, setting)
    elif not path.exists() and re.search(r"[*?\[]", str(path)):
        file_paths = files_matching(path, source, setting)
    elif source.split:
        raise UserError(f"{setting}: `split` chooses within a dataset, and {path} is one file.")
    else:
        file_paths = [path]
    if sheet and any(format_suffix(file_path) not in _WORKBOOK_SUFFIXES for file_path in file_paths):
        raise UserError(f"{setting}: `subset` chooses a dataset's configuration or a sheet, and {path} has neither.")

    spool = Spool(path)
    files = [_open_file(file_path, source.encoding, sheet, setting, prompt_keys, spool) for file_path in file_paths]
    return SourceRows(files, path.resolve() if path.is_dir() else None)


def _open_file(
    path: Path, encoding: str | None, sheet: str | None, setting: str, prompt_keys: Collection[str], spool: Spool
) -> DataFile:
    """Open one data file, which may be compressed, with the reader that its first bytes and its suffix call for.

    The rows of a text file or a workbook are copied into `spool`, a temporary file that gives random access to them.
    """
    suffix = format_suffix(path)
    with unpacked(path) as unpacked_path:
        with unpacked_path.open("rb") as file:
            first_bytes = file.read(4)

        is_parquet = first_bytes == b"PAR1"
        if is_parquet or suffix == ".arrow":
            from opsd.data.readers.arrow import open_columnar

            return open_columnar(unpacked_path, path, setting, is_parquet)
        if suffix in _WORKBOOK_SUFFIXES and first_bytes.startswith(b"PK"):
            from opsd.data.readers.workbook import workbook_rows

            rows = workbook_rows(unpacked_path, path, prompt_keys, sheet)
            return SpooledRows(path, rows, spool, is_table=True, unit="row")
        for magic, advice in _UNREADABLE_FORMATS.items():
            if first_bytes.startswith(magic):
                raise UserError(f"{setting}: {path} is {advice}.")

        try:
            encoding = encoding or json.detect_encoding(first_bytes)
            # Bytes that do not decode are kept, so that they spoil only their own row.
            with unpacked_path.open(encoding=encoding, errors="surrogateescape") as text_file:
                return _read_text_file(text_file, path, prompt_keys, spool)
        except UnicodeError as error:
            raise UserError(f"{setting}: {path} cannot be decoded ({error}). Save it as UTF-8.") from None


def _read_text_file(file: TextIO, path: Path, prompt_keys: Collection[str], spool: Spool) -> SpooledRows:
    """Read the rows of a JSON or CSV file into `spool`. If the suffix names neither, the first character decides."""
    suffix = format_suffix(path)
    opening = file.read(4096).removeprefix("\ufeff").lstrip()
    file.seek(0)

    looks_like_json = suffix not in DELIMITED_SUFFIXES and opening[:1] in "[{"
    if not opening or suffix in JSON_SUFFIXES or looks_like_json:
        return SpooledRows(path, json_rows(file, path, prompt_keys), spool, is_table=False)

    header = find_header(file, path, prompt_keys)
    rows = delimited_rows(file, path, header)
    return SpooledRows(path, rows, spool, is_table=True, has_semicolons=header.delimiter == ";")


def _is_saved_dataset(folder: Path) -> bool:
    """Return whether `folder` was written by `save_to_disk` of the `datasets` library."""
    return (folder / "state.json").is_file() or (folder / "dataset_dict.json").is_file()


def _declares_its_files(folder: Path) -> bool:
    """Return whether `folder` is a copy of a Hub dataset whose README lists each configuration's files."""
    card = folder / "README.md"
    return card.is_file() and re.search(rb"^configs:", card.read_bytes(), re.MULTILINE) is not None


def _is_hub_name(path: Path) -> bool:
    """Return whether `path` should be looked up on the Hub: it has the form `owner/name`, and `owner` is no folder.

    A name with a data file's suffix is more likely a mistyped path, so it does not count.
    """
    has_hub_form = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", str(path))
    if not has_hub_form or path.parent.exists():
        return False
    return format_suffix(path) not in (*DATA_SUFFIXES, ".txt")
