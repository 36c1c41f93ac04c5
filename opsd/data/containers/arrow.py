"""Parquet files and Hugging Face datasets. `datasets` maps them from its cache, so embedded images stay on disk."""

import glob
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import datasets

from opsd.config.data import SourceSettings
from opsd.errors import UserError, first_line

_PARQUET_BATCH = 64  # rows converted at a time; each may hold megabytes of image


class ArrowRows:
    def __init__(self, dataset: Any, label: str, folder: Path) -> None:
        self.folder = folder
        self._label = label
        self._table = dataset.with_format("arrow")  # leaves images and videos undecoded

    def __len__(self) -> int:
        return len(self._table)

    def __getitem__(self, index: int) -> dict[str, Any]:
        (row,) = self._table[index].to_pylist()
        return {key: value for key, value in row.items() if value == value}  # NaN is how pandas leaves a cell empty

    def origin(self, index: int) -> str:
        return f"{self._label}, row {index + 1}"


def open_parquet(path: Path, setting: str) -> ArrowRows:
    with _reading(path, setting):
        dataset = datasets.Dataset.from_parquet(glob.escape(str(path.absolute())), batch_size=_PARQUET_BATCH)
    return ArrowRows(dataset, str(path), path.parent.resolve())


def open_dataset(path: Path, source: SourceSettings, setting: str) -> ArrowRows:
    """`path` is a folder from `save_to_disk`, a folder of data files, or a name on the hub."""
    with _reading(path, setting):
        if (path / "state.json").is_file() or (path / "dataset_dict.json").is_file():
            dataset = datasets.load_from_disk(str(path))
        else:
            dataset = datasets.load_dataset(str(path.absolute() if path.is_dir() else path), source.subset)
    label = str(path)
    if isinstance(dataset, dict):
        split = _choose_split(list(dataset), source, setting)
        dataset, label = dataset[split], f"{path}, split {split}"
    elif source.split:
        raise UserError(f"{setting}: {path} has no splits, so leave out `split`.")
    return ArrowRows(dataset, label, path.resolve() if path.is_dir() else Path.cwd())


def _choose_split(splits: list[str], source: SourceSettings, setting: str) -> str:
    usual = ["validation", "val", "test"] if setting == "data.eval" else ["train"]
    for name in [source.split] if source.split else usual:
        if name in splits:
            return name
    if len(splits) == 1 and not source.split:
        return splits[0]
    raise UserError(f"{setting}: {source.path} has the splits {', '.join(splits)}. Name one of them with `split`.")


@contextmanager
def _reading(path: Path, setting: str) -> Iterator[None]:
    datasets.disable_progress_bars()
    datasets.logging.set_verbosity(datasets.logging.CRITICAL)
    try:
        yield
    except Exception as error:  # datasets, pyarrow and the hub each raise their own kinds
        raise UserError(f"{setting}: cannot read {path}: {first_line(error.__cause__ or error)}") from None
