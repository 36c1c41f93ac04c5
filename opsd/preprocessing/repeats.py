"""Detection of held-out examples whose question is also trained on."""

import logging

import numpy as np

from opsd.preprocessing.split import Split

log = logging.getLogger(__name__)

_REPEATS_SHOWN = 5


def warn_of_repeats(
    train: Split, train_keys: np.ndarray, held_out: Split, held_out_keys: np.ndarray, list_all: bool
) -> None:
    """Warn of held-out examples that duplicate a training example, and give the file and line of both.

    Args:
        train_keys: Each training example's `repeat_keys`, `[train examples, 2]`.
        held_out_keys: The same for the held-out examples, `[held-out examples, 2]`.
        list_all: Whether to list every duplicate, and not just the first few.
    """
    repeats = _find_repeats(train_keys, held_out_keys)
    if not repeats:
        return
    listed_repeats = repeats if list_all else repeats[:_REPEATS_SHOWN]
    lines = [f"  {held_out.origin(repeat)} repeats {train.origin(original)}" for repeat, original in listed_repeats]
    if len(listed_repeats) < len(repeats):
        lines.append("  `opsd check` lists them all.")
    log.warning(
        f"{len(repeats)} of {len(held_out)} held-out example(s) repeat a training example's question and media, "
        "so their scores do not show how the student does on new questions:\n" + "\n".join(lines)
    )


def _find_repeats(train_keys: np.ndarray, held_out_keys: np.ndarray) -> list[tuple[int, int]]:
    """Find the held-out examples that share a key with a training example. Both arrays are `[examples, keys]`.

    Returns:
        For each such example, its index and that of the first training example that it shares a key with.
    """
    if not len(train_keys) or not len(held_out_keys):
        return []
    train_count, keys_per_example = train_keys.shape
    unique_keys, first_flat_indices = np.unique(train_keys, return_index=True)  # sorted
    first_examples = first_flat_indices // keys_per_example  # the first training example with each key

    positions = np.searchsorted(unique_keys, held_out_keys).clip(max=len(unique_keys) - 1)  # [held-out examples, keys]
    is_trained_on = unique_keys[positions] == held_out_keys
    originals = np.where(is_trained_on, first_examples[positions], train_count).min(axis=1)  # [held-out examples]
    repeats = np.flatnonzero(is_trained_on.any(axis=1))
    return [(int(repeat), int(originals[repeat])) for repeat in repeats]
