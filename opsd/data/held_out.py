"""The split of examples into training and held-out ones under `data.eval_fraction`, with no image on both sides."""

import numpy as np

from opsd.errors import UserError


def choose_held_out(answered: np.ndarray, links: np.ndarray, fraction: float, seed: int) -> np.ndarray:
    """Choose about `fraction` of the examples at random to hold out, never separating examples that share a key.

    Linked examples form a cluster, which is held out whole or not at all. If any cluster has a gold answer for all of
    its examples, only such clusters are chosen.

    Args:
        answered: Whether each example has a gold answer, `[examples]`.
        links: Pairs of an example's index and a key, such as the hash of one of its images, `[links, 2]`.

    Returns:
        A boolean mask that is true for the held-out examples, `[examples]`.

    Raises:
        UserError: If no cluster can be held out while leaving an example to train on.
    """
    example_count = len(answered)
    cluster_ids = _cluster_ids(example_count, links)  # [examples]
    cluster_sizes = np.bincount(cluster_ids)  # by cluster id; 0 for an id that no cluster has
    unanswered_counts = np.bincount(cluster_ids, weights=~answered)
    candidates = np.flatnonzero((unanswered_counts == 0) & (cluster_sizes > 0))
    if not len(candidates):
        candidates = np.flatnonzero(cluster_sizes)

    # If even the smallest cluster is larger than the target, one such cluster is held out.
    target_count = max(1, round(fraction * example_count))
    smallest_size = cluster_sizes[candidates].min(initial=example_count)
    max_count = min(max(target_count, smallest_size), example_count - 1)

    is_cluster_held_out = np.zeros(len(cluster_sizes), bool)
    held_out_count = 0
    for cluster in np.random.default_rng(seed).permutation(candidates):
        if held_out_count + cluster_sizes[cluster] <= max_count:
            is_cluster_held_out[cluster] = True
            held_out_count += int(cluster_sizes[cluster])
    if not held_out_count:
        raise UserError(
            f"data.eval_fraction: about {target_count} of {example_count} examples cannot be held out. "
            "They must share no image or prompt with the rest."
        )
    return is_cluster_held_out[cluster_ids]


def _cluster_ids(example_count: int, links: np.ndarray) -> np.ndarray:
    """Return for each example the lowest index among the examples that it shares a key with, directly or not.

    `links` holds pairs of an example's index and a key, `[links, 2]`. The clusters are found by union-find.
    """
    parents = list(range(example_count))

    def find_root(example: int) -> int:
        """Return the lowest index in an example's cluster so far, shortening the path to it on the way."""
        while parents[example] != example:
            parents[example] = parents[parents[example]]
            example = parents[example]
        return example

    # After sorting by key, the examples that share a key are neighbours.
    sorted_links = links[np.argsort(links[:, 1], kind="stable")]
    examples = sorted_links[:, 0]
    keys = sorted_links[:, 1]
    for index in np.flatnonzero(keys[1:] == keys[:-1]):
        first_root = find_root(int(examples[index]))
        second_root = find_root(int(examples[index + 1]))
        parents[max(first_root, second_root)] = min(first_root, second_root)
    return np.fromiter(map(find_root, range(example_count)), np.int64, example_count)
