"""The reader for Parquet files, Arrow files and Hugging Face datasets.

The `datasets` library memory-maps them from its cache, so embedded images stay on disk.
"""

import glob
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import datasets
import numpy as np

from opsd.config import SourceSettings
from opsd.data.readers.folders import choose_split
from opsd.errors import UserError, first_line

_PARQUET_BATCH = 64  # rows converted at a time; each may hold megabytes of image

Decoder = Callable[[Any], Any]


class ArrowRows:
    """The rows of a `datasets.Dataset`, as a `DataFile`. `label` names the dataset in error messages."""

    is_table = False
    is_columnar = True
    has_semicolons = False

    def __init__(self, dataset: Any, label: str, folder: Path) -> None:
        self.folder = folder
        self._label = label
        self._table = dataset.with_format("arrow")  # leaves images and videos undecoded
        self._decode = _make_decoder(dict(dataset.features))
        mapped_paths = [Path(cache_file["filename"]) for cache_file in dataset.cache_files]
        self._initial_stats = {path: path.stat() for path in mapped_paths}

    def __len__(self) -> int:
        return len(self._table)

    def __getitem__(self, index: int) -> dict[str, Any]:
        """Return the columns of a row, without those that are NaN, which is how pandas leaves a cell empty."""
        self._require_unchanged()
        (row,) = self._table[index].to_pylist()
        if self._decode:
            row = self._decode(row)
        return {key: value for key, value in row.items() if value == value}  # only NaN differs from itself

    def origin(self, index: int) -> str:
        """Return the dataset's label and the row's number, for error messages."""
        return f"{self._label}, row {index + 1}"

    def _require_unchanged(self) -> None:
        """Raise a `UserError` if one of the dataset's memory-mapped files has been rewritten in place.

        Reading a mapped file that was truncated kills the process. One that was deleted or replaced stays readable.
        """
        for path, initial in self._initial_stats.items():
            try:
                current = path.stat()
            except FileNotFoundError:
                continue
            is_same_file = current.st_ino == initial.st_ino
            is_modified = current.st_size != initial.st_size or current.st_mtime_ns != initial.st_mtime_ns
            if is_same_file and is_modified:
                raise UserError(f"{path} was rewritten while it was in use; put the earlier rows back to resume")


def open_columnar(unpacked_path: Path, path: Path, setting: str, is_parquet: bool) -> ArrowRows:
    """Open a Parquet or Arrow file.

    `path` is the file that the user named. `unpacked_path` is the same, or a temporary copy if `path` is compressed.
    """
    # `datasets` keys its cache by the modification time, which a copy can preserve. Nothing can preserve the ctime.
    stat = path.stat()
    cache = Path(datasets.config.HF_DATASETS_CACHE, "opsd", f"{stat.st_ino}-{stat.st_size}-{stat.st_ctime_ns}")
    with _reading(path, setting):
        if is_parquet:
            pattern = glob.escape(str(unpacked_path.absolute()))
            dataset = datasets.Dataset.from_parquet(pattern, batch_size=_PARQUET_BATCH, cache_dir=str(cache))
        else:
            is_temporary = unpacked_path != path
            dataset = datasets.Dataset.from_file(str(unpacked_path), in_memory=is_temporary)
    return ArrowRows(dataset, str(path), path.parent.resolve())


def open_dataset(path: Path, source: SourceSettings, setting: str) -> ArrowRows:
    """Open a Hugging Face dataset, where `path` is a folder written by `save_to_disk` or a name on the Hub."""
    with _reading(path, setting):
        if path.is_dir():
            dataset = datasets.load_from_disk(str(path))
        else:
            dataset = datasets.load_dataset(str(path), source.subset)
    media_folder = path.resolve() if path.is_dir() else Path.cwd()
    return dataset_rows(dataset, media_folder, source, setting)


def dataset_rows(dataset: Any, folder: Path, source: SourceSettings, setting: str) -> ArrowRows:
    """Return the rows of a `Dataset`, or of the split of a `DatasetDict` that `source` asks for.

    Relative media paths start at `folder`. A streaming dataset, or one with a lazy transform, raises a `UserError`.
    """
    label = source.path
    if isinstance(dataset, dict):
        split = choose_split(dataset, source, setting)
        dataset = dataset[split]
        label = f"{label}, split {split}"
    elif source.split:
        raise UserError(f"{setting}: {label} has no splits, so leave out `split`.")

    if not isinstance(dataset, datasets.Dataset):
        raise UserError(f"{setting}: rows are read by their number, which a {type(dataset).__name__} cannot do.")
    if dataset.format["type"] == "custom":
        raise UserError(f"{setting}: the dataset's transform would not be applied. Use `map` in its place.")
    return ArrowRows(dataset, label, folder)


def declared_files(folder: Path, source: SourceSettings, setting: str) -> list[Path]:
    """Return the data files that the README of a dataset's folder lists for the source's `subset` and `split`."""
    with _reading(folder, setting):
        builder = datasets.load_dataset_builder(str(folder.absolute()), source.subset)
        files_by_split = builder.config.data_files
    split = choose_split([str(name) for name in files_by_split], source, setting)
    return [Path(file) for file in files_by_split[split]]


def _make_decoder(feature: Any) -> Decoder | None:
    """Return a function that converts the raw Arrow values of a `datasets` feature, or `None` if they need none.

    A class label becomes its name. A float16 or float32 gets the digits that were written, so that 0.1 does not turn
    into 0.10000000149. Mappings and lists are converted recursively, and nulls pass through.
    """
    if isinstance(feature, datasets.ClassLabel):

        def decode_label(index: int | None) -> str | None:
            """Return the name of a class label, or `None` for a missing or out-of-range index."""
            if index is None or not 0 <= index < len(feature.names):
                return None
            return feature.names[index]

        return decode_label

    if isinstance(feature, datasets.Value) and feature.dtype in ("float16", "float32"):
        float_type = np.dtype(feature.dtype).type
        return lambda number: float(str(float_type(number))) if number else number

    if isinstance(feature, dict):
        return _make_mapping_decoder(feature)

    decode_item = _make_decoder(feature.feature) if hasattr(feature, "feature") else None
    if decode_item:
        return lambda items: [decode_item(item) for item in items] if items else items
    return None


def _make_mapping_decoder(features: dict[str, Any]) -> Decoder | None:
    """Return a function that converts each value of a mapping with these `features`, or `None` if none needs it."""
    decoders = {}
    for key, feature in features.items():
        if decoder := _make_decoder(feature):
            decoders[key] = decoder

    def decode_mapping(mapping: dict[str, Any] | None) -> dict[str, Any] | None:
        """Return a mapping with its values converted, leaving an empty or null one as it is."""
        if not mapping:
            return mapping
        return mapping | {key: decode(mapping[key]) for key, decode in decoders.items()}

    return decode_mapping if decoders else None


@contextmanager
def _reading(path: Path, setting: str) -> Iterator[None]:
    """Silence the `datasets` library, and turn any error inside the block into a `UserError` that names `path`."""
    datasets.disable_progress_bars()
    datasets.logging.set_verbosity(datasets.logging.CRITICAL)
    try:
        yield
    except Exception as error:  # datasets, pyarrow and the hub each raise their own kinds
        raise UserError(f"{setting}: cannot read {path}: {first_line(error.__cause__ or error)}") from None
