"""Finds the held-out examples whose question is also trained on."""

import logging

import numpy as np

from opsd.preprocessing.split import Split

log = logging.getLogger(__name__)

_SHOWN = 5


def warn_of_repeats(
    train: Split, train_keys: np.ndarray, held_out: Split, held_out_keys: np.ndarray, list_all: bool
) -> None:
    """Count the repeats, and name each with its training row. The keys hold each example's `repeat_keys`."""
    repeats = _find_repeats(train_keys, held_out_keys)
    if not repeats:
        return
    shown = repeats if list_all else repeats[:_SHOWN]
    lines = [f"  {_origin(held_out, repeat)} repeats {_origin(train, original)}" for repeat, original in shown]
    if len(shown) < len(repeats):
        lines.append("  `opsd check` lists them all.")
    log.warning(
        f"{len(repeats)} of {len(held_out)} held-out example(s) repeat a training example's question and media, "
        "so their scores do not show how the student does on new questions:\n" + "\n".join(lines)
    )


def _find_repeats(train_keys: np.ndarray, held_out_keys: np.ndarray) -> list[tuple[int, int]]:
    """Pair each held-out example that has a training example's key with the first such example."""
    if not len(train_keys) or not len(held_out_keys):
        return []
    known, first_places = np.unique(train_keys, return_index=True)
    first_examples = first_places // train_keys.shape[1]
    places = np.searchsorted(known, held_out_keys).clip(max=len(known) - 1)
    is_known = known[places] == held_out_keys
    originals = np.where(is_known, first_examples[places], len(train_keys)).min(axis=1)
    return [(int(example), int(originals[example])) for example in np.flatnonzero(is_known.any(axis=1))]


def _origin(split: Split, index: int) -> str:
    entry = split.entries[index]
    return split.sources[entry["source"]].rows.origin(int(entry["row"]))
