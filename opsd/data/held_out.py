"""Splits examples into training and held-out ones, keeping each image on one side."""

import numpy as np

from opsd.errors import UserError


def choose_held_out(answered: np.ndarray, links: np.ndarray, fraction: float, seed: int) -> np.ndarray:
    """Return a mask of the held-out examples. If any example has an answer, only such ones are chosen.

    `links` has rows of (example, key), and examples that share a key stay together.
    """
    group = _groups(len(answered), links)
    sizes = np.bincount(group)
    unanswered = np.bincount(group, weights=~answered)
    wanted = max(1, round(fraction * len(answered)))
    chosen, count = np.zeros(len(sizes), bool), 0
    candidates = np.flatnonzero((unanswered == 0) & (sizes > 0))
    if not len(candidates):
        candidates = np.flatnonzero(sizes)
    # Where even the smallest group is larger than was asked, one such group is held out.
    room = min(max(wanted, sizes[candidates].min(initial=len(answered))), len(answered) - 1)
    for candidate in np.random.default_rng(seed).permutation(candidates):
        if count + sizes[candidate] <= room:
            chosen[candidate], count = True, count + int(sizes[candidate])
    if not count:
        raise UserError(
            f"data.eval_fraction: about {wanted} of {len(answered)} examples cannot be held out. "
            "They must share no image or prompt with the rest."
        )
    return chosen[group]


def _groups(count: int, links: np.ndarray) -> np.ndarray:
    """For each example, the lowest index among those that it is linked to, directly or not."""
    leader = list(range(count))

    def find(example: int) -> int:
        while leader[example] != example:
            leader[example] = leader[leader[example]]
            example = leader[example]
        return example

    ordered = links[np.argsort(links[:, 1], kind="stable")]
    for at in np.flatnonzero(ordered[1:, 1] == ordered[:-1, 1]):
        first, second = sorted((find(int(ordered[at, 0])), find(int(ordered[at + 1, 0]))))
        leader[second] = first
    return np.fromiter(map(find, range(count)), np.int64, count)
