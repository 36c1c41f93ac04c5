"""Lets a resumed run go on without the rows that have gone bad since it began, under `data.skip_bad_rows`."""

import io
import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.lib.recfunctions import require_fields

from opsd.config import Config
from opsd.errors import as_user_error
from opsd.preprocessing import ENTRY, Dataset, Split

log = logging.getLogger(__name__)

ROWS_FILE = "rows.npz"  # a checkpoint's record of the examples that its run began with

_EXAMPLE_FIELDS = ("source", "row", "turn", "fit", "digest")


def splits_of(data: Dataset) -> dict[str, Split]:
    """Return the training and the held-out examples, by the settings that name them."""
    return {"data.train": data.train, "data.eval": data.held_out}


def rows_file(splits: Mapping[str, Split]) -> bytes:
    """Return the content of a checkpoint's `ROWS_FILE`."""
    file = io.BytesIO()
    np.savez(file, allow_pickle=False, **{setting: split.entries for setting, split in splits.items()})
    return file.getvalue()


def stored_entries(checkpoint: Path | None) -> dict[str, np.ndarray]:
    """Read a checkpoint's examples, by setting. The file is optional, and so is the field `media`."""
    if checkpoint is None or not (checkpoint / ROWS_FILE).exists():
        return {}
    with as_user_error(f"Cannot read {checkpoint / ROWS_FILE}"), np.load(checkpoint / ROWS_FILE) as file:
        return {setting: require_fields(entries, ENTRY) for setting, entries in file.items()}


def rows_at_the_start(data: Dataset, stored: Mapping[str, np.ndarray], config: Config) -> dict[str, Split] | None:
    """Return the splits that the run began with, if today's differ only by rows that have gone bad.

    The rows that are still good have the digests of today's media, so that a replaced image is not overlooked.
    """
    began = {}
    for setting, split in splits_of(data).items():
        entries = stored[setting].copy()
        good = _good_entries(data, setting, config)
        is_good = _among(entries, good)
        lost = entries[~is_good]
        if not all(split.is_as_written(entry) for entry in lost) or _among(lost, good, ["source", "row"]).any():
            return None
        media = dict(zip(_keys(good), good["media"], strict=True))
        entries["media"][is_good] = [media[key] for key in _keys(entries[is_good])]
        began[setting] = replace(split, entries=entries)
    everything = np.concatenate(list(stored.values()))
    has_no_new_rows = all(_among(split.entries, everything).all() for split in splits_of(data).values())
    return began if has_no_new_rows else None


def without_lost_rows(data: Dataset, began: Mapping[str, Split], config: Config) -> Dataset:
    """Give each lost row's turn to the next good row of its source, so that no other row moves or is held out."""
    train = began["data.train"]
    good = np.flatnonzero(_among(train.entries, _good_entries(data, "data.train", config)))
    stand_ins = np.arange(len(train))
    sources = train.entries["source"]
    for lost in np.setdiff1d(stand_ins, good):
        of_its_source = good[sources[good] == sources[lost]]  # a blend's order depends on each source's size
        choices = of_its_source if len(of_its_source) else good
        stand_ins[lost] = choices[np.searchsorted(choices, lost) % len(choices)]
    train = replace(train, entries=train.entries[stand_ins], donors=None)
    held_out = began["data.eval"]
    held_out = held_out.where(_among(held_out.entries, _good_entries(data, "data.eval", config)))
    log.warning(
        f"{len(train) - len(good)} training and {len(began['data.eval']) - len(held_out)} held-out example(s) have "
        "gone bad since the run began. Other rows take the turns of the first, and the second are not scored."
    )
    if data.train.donors is not None:
        train = train.shuffled(data.train.borrowers)
        held_out = held_out.shuffled(data.train.borrowers)
    return replace(data, train=train, held_out=held_out)


def _good_entries(data: Dataset, setting: str, config: Config) -> np.ndarray:
    """Return a split's good examples. Under `data.eval_fraction` they were split anew, so both splits count."""
    splits = splits_of(data)
    chosen = splits.values() if config.data.eval_fraction else [splits[setting]]
    return np.concatenate([split.entries for split in chosen])


def _among(entries: np.ndarray, others: np.ndarray, fields: Sequence[str] = _EXAMPLE_FIELDS) -> np.ndarray:
    known = set(_keys(others, fields))
    return np.array([key in known for key in _keys(entries, fields)], bool)


def _keys(entries: np.ndarray, fields: Sequence[str] = _EXAMPLE_FIELDS) -> list[bytes]:
    columns = [entries[name] for name in fields]
    return [b"".join(value.tobytes() for value in values) for values in zip(*columns, strict=True)]
