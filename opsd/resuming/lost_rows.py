"""Resuming without the rows that have become unreadable since the run began, under `data.skip_bad_rows`.

Each checkpoint stores its run's entries: one small numpy record for each example, with its place and its digests.
"""

import io
import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.lib.recfunctions import require_fields

from opsd.config import Config
from opsd.errors import as_user_error
from opsd.preprocessing import EXAMPLE_RECORD, Dataset, Split

log = logging.getLogger(__name__)

ROWS_FILE = "rows.npz"  # a checkpoint's record of the examples that its run began with

_EXAMPLE_FIELDS = ("source", "row", "turn", "fit", "digest")


def splits_of(data: Dataset) -> dict[str, Split]:
    """Return the training and the held-out examples, by the settings that name them."""
    return {"data.train": data.train, "data.eval": data.held_out}


def rows_file(splits: Mapping[str, Split]) -> bytes:
    """Serialize the entries of each split as an .npz file, which every checkpoint keeps as `ROWS_FILE`."""
    file = io.BytesIO()
    np.savez(file, allow_pickle=False, **{setting: split.entries for setting, split in splits.items()})
    return file.getvalue()


def stored_entries(checkpoint: Path | None) -> dict[str, np.ndarray]:
    """Read the entries of the examples that a checkpoint's run began with, by setting (`data.train`, `data.eval`).

    The result is empty without a checkpoint, or if it lacks the file. A field that an older file lacks, such as
    `media`, is filled with zeros.
    """
    if checkpoint is None or not (checkpoint / ROWS_FILE).exists():
        return {}
    with as_user_error(f"Cannot read {checkpoint / ROWS_FILE}"), np.load(checkpoint / ROWS_FILE) as file:
        return {setting: require_fields(entries, EXAMPLE_RECORD) for setting, entries in file.items()}


def restore_original_splits(data: Dataset, stored: Mapping[str, np.ndarray], config: Config) -> dict[str, Split] | None:
    """Rebuild the splits that the run began with from their `stored` entries, by setting.

    Return None unless the current `data` differs from them only by unedited rows that have become unreadable. The rows
    that are still good get the digests of their current media, so that a replaced image is still noticed.
    """
    original_splits = {}
    for setting, split in splits_of(data).items():
        entries = stored[setting].copy()
        good_entries = _good_entries(data, setting, config)
        is_good = _is_among(entries, good_entries)  # [examples]
        lost_entries = entries[~is_good]
        if not all(split.is_row_unchanged(entry) for entry in lost_entries):
            return None  # a row was edited or removed
        if _is_among(lost_entries, good_entries, ["source", "row"]).any():
            return None  # a row is still good, but gives other examples
        media_by_key = dict(zip(_entry_keys(good_entries), good_entries["media"], strict=True))
        entries["media"][is_good] = [media_by_key[key] for key in _entry_keys(entries[is_good])]
        original_splits[setting] = replace(split, entries=entries)

    all_stored = np.concatenate(list(stored.values()))
    has_new_rows = not all(_is_among(split.entries, all_stored).all() for split in splits_of(data).values())
    return None if has_new_rows else original_splits


def without_lost_rows(data: Dataset, original_splits: Mapping[str, Split], config: Config) -> Dataset:
    """Return the dataset that the run began with, without the rows that have become unreadable.

    Each lost training example is replaced by the next good one of its source, so that no other example changes its
    place in the order or is held out. Lost held-out examples are dropped.
    """
    train = original_splits["data.train"]
    is_good = _is_among(train.entries, _good_entries(data, "data.train", config))  # [examples]
    good_indices = np.flatnonzero(is_good)
    sources = train.entries["source"]  # [examples]
    replacements = np.arange(len(train))  # for each example, the index of the one that is used in its place
    for lost_index in np.flatnonzero(~is_good):
        # It should be of the same source, since the order of a blend depends on each source's size.
        candidates = good_indices[sources[good_indices] == sources[lost_index]]
        if not len(candidates):
            candidates = good_indices
        next_position = np.searchsorted(candidates, lost_index) % len(candidates)
        replacements[lost_index] = candidates[next_position]
    train = replace(train, entries=train.entries[replacements], donors=None)

    original_held_out = original_splits["data.eval"]
    held_out = original_held_out.where(_is_among(original_held_out.entries, _good_entries(data, "data.eval", config)))
    lost_train_count = len(train) - len(good_indices)
    lost_held_out_count = len(original_held_out) - len(held_out)
    log.warning(
        f"{lost_train_count} training and {lost_held_out_count} held-out example(s) have "
        "gone bad since the run began. Other rows take the turns of the first, and the second are not scored."
    )

    if data.train.donors is not None:  # the run shuffles privilege among its rows, which must be done anew
        train = train.with_shuffled_privilege(data.train.borrowers)
        held_out = held_out.with_shuffled_privilege(data.train.borrowers)
    return replace(data, train=train, held_out=held_out)


def _good_entries(data: Dataset, setting: str, config: Config) -> np.ndarray:
    """Return the entries of the currently readable examples that may belong to the split of `setting`.

    Under `data.eval_fraction` this job has divided the rows anew, so those of both splits are returned.
    """
    splits = splits_of(data)
    candidate_splits = splits.values() if config.data.eval_fraction else [splits[setting]]
    return np.concatenate([split.entries for split in candidate_splits])


def _is_among(entries: np.ndarray, others: np.ndarray, fields: Sequence[str] = _EXAMPLE_FIELDS) -> np.ndarray:
    """Return a boolean mask [entries] of the entries that equal one of `others` in all of `fields`."""
    other_keys = set(_entry_keys(others, fields))
    return np.array([key in other_keys for key in _entry_keys(entries, fields)], bool)


def _entry_keys(entries: np.ndarray, fields: Sequence[str] = _EXAMPLE_FIELDS) -> list[bytes]:
    """Return a hashable key for each record of a structured array: the bytes of its `fields`, joined."""
    columns = [entries[name] for name in fields]
    keys = []
    for values in zip(*columns, strict=True):
        keys.append(b"".join(value.tobytes() for value in values))
    return keys
