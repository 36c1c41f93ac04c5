"""The choice of values for the settings that are `auto`: the fastest ones that fit in memory.

Here a budget is the tokens of a micro-batch, a chunk the tokens of which the loss computes logits at once, and a cache
the tokens of the KV cache.
"""

import math
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from typing import Any

from opsd.config import Config
from opsd.planning.cluster import Cluster
from opsd.planning.memory import Plan, estimate
from opsd.planning.phases import RankMemory
from opsd.planning.profile import Profile
from opsd.planning.settings import BUDGET, CACHE, CHECKPOINTING, CHUNK, LEANEST, MERGING, auto_keys, override_settings
from opsd.planning.sizes import max_useful_budget, max_useful_chunk, min_efficient_budget
from opsd.planning.workload import Workload

_BUDGET_STEP = 256
_CACHE_STEP = 1024
_CHUNKS = [2**power for power in range(6, 14)]
_SMALL_CHUNK = 256  # the first aim when memory is short
_EFFICIENT_CHUNK = 1024

# With a KV cache that is too small, the number of decode steps is inversely proportional to its size. So a gain
# elsewhere must leave it these fractions of the largest size that would fit. Merging LoRA saves two matrix products in
# three, which is worth far more than merging projections alone.
_MIN_CACHE_FRACTION = 0.9
_MIN_CACHE_FRACTION_WITH_MERGED_LORA = 2 / 3

# The factor by which a phase that does not fit even with the leanest values may still grow, where that buys speed.
_MAX_OVERFLOW_GROWTH = 1.02


def choose_auto_values(workload: Workload, config: Config, cluster: Cluster) -> tuple[Config, dict[str, Any]]:
    """Choose the fastest values that fit in memory for the settings that are `auto`.

    All start at the value that takes least memory, and are raised in the order of the time that they save. The result
    depends on the arguments alone.

    Returns:
        The config with those values filled in, and the values by dotted key.
    """
    tuner = _Tuner(workload, config, cluster)
    if not tuner.values:
        return config, {}
    rank = RankMemory(workload, config, cluster, local_rank=0)
    budgets = _multiples(_BUDGET_STEP, max_useful_budget(workload, config, cluster))
    max_chunk = max_useful_chunk(workload, cluster)
    chunks = [chunk for chunk in _CHUNKS if chunk <= max_chunk]
    caches = _multiples(_CACHE_STEP, rank.max_useful_cache())

    efficient_budgets = _up_to(budgets, min_efficient_budget(workload, config, cluster))
    _tune_training(tuner, efficient_budgets, chunks)
    _tune_sampling(tuner, caches, config, workload.student)
    # The chunk and the budget gain less with each doubling, so they take turns at the remaining memory.
    for fraction in (1 / 4, 1 / 2, 1):
        tuner.raise_to_largest(CHUNK, _up_to(chunks, fraction * chunks[-1]))
        tuner.raise_to_largest(BUDGET, _up_to(budgets, fraction * budgets[-1]))
    tuner.raise_to_largest(CACHE, caches)
    return override_settings(config, tuner.values), tuner.values


class _Tuner:
    """The current values of the `auto` settings. A change is applied only if the run still fits in memory.

    A change of a setting that is not `auto` is ignored.
    """

    def __init__(self, workload: Workload, config: Config, cluster: Cluster) -> None:
        self._workload = workload
        self._config = config
        self._cluster = cluster
        self._overflow_limits: dict[str, float] = {}  # the bytes allowed to each phase that cannot fit anyway
        self.values = {key: LEANEST[key] for key in auto_keys(config, cluster.has_gpus)}

    def try_apply(self, changes: Mapping[str, Any]) -> bool:
        """Apply all of the changes if the run then fits in memory, and otherwise none. Return whether it fits."""
        fits = self._fits(changes)
        if fits:
            self.values = self._values_with(changes)
        return fits

    def largest_fitting(self, key: str, candidates: Sequence[int]) -> int:
        """Return the largest of a setting's ascending `candidates` that fits in memory, or the smallest if none does.

        For a setting that is not `auto`, this is simply the largest.
        """
        # The largest is tried first: an update of one micro-batch accumulates no gradients, so it can fit where a
        # smaller budget does not.
        if key not in self.values or self._fits({key: candidates[-1]}):
            return candidates[-1]
        first_too_large = bisect_left(candidates, True, key=lambda value: not self._fits({key: value}))
        return candidates[max(0, first_too_large - 1)]

    def raise_to_largest(self, key: str, candidates: Sequence[int]) -> None:
        """Raise an `auto` setting to the largest of the ascending `candidates` that fits. It is never lowered."""
        if key in self.values:
            value = max(self.values[key], self.largest_fitting(key, candidates))
            self.try_apply({key: value})

    def allow_overflows(self) -> None:
        """From here on, accept the phases that already exceed the device's memory, as long as they barely grow.

        The estimate may be wrong about them, and the other phases can still be made fast.
        """
        for phase, size in self._estimate({}).phases.items():
            if size > self._cluster.memory:
                self._overflow_limits[phase] = _MAX_OVERFLOW_GROWTH * size

    def _fits(self, changes: Mapping[str, Any]) -> bool:
        """Return whether, with these changes, every phase fits the device or stays within its allowed overflow."""
        phases = self._estimate(changes).phases
        return all(size <= self._overflow_limits.get(phase, self._cluster.memory) for phase, size in phases.items())

    def _estimate(self, changes: Mapping[str, Any]) -> Plan:
        """Estimate the run's memory under the current values with these changes, without applying them."""
        config = override_settings(self._config, self._values_with(changes))
        return estimate(self._workload, config, self._cluster)

    def _values_with(self, changes: Mapping[str, Any]) -> dict[str, Any]:
        """Return a copy of the current values with these changes, ignoring those of settings that are not `auto`."""
        return {key: changes.get(key, value) for key, value in self.values.items()}


def _tune_training(tuner: _Tuner, budgets: Sequence[int], chunks: Sequence[int]) -> None:
    """Raise the micro-batch size until it keeps the device busy, without activation checkpointing if that fits.

    `budgets` are the ascending micro-batch sizes up to that aim, and `chunks` the ascending sizes of the loss's chunk.
    If the aim does not fit, checkpointing stays on, and both are raised as far as memory allows.
    """
    without_checkpointing = {CHECKPOINTING: False, BUDGET: budgets[-1], CHUNK: _up_to(chunks, _EFFICIENT_CHUNK)[-1]}
    # This is tried first, so that a run with memory to spare never has to trace a checkpointed forward pass.
    if tuner.try_apply(without_checkpointing):
        return
    tuner.allow_overflows()
    if not tuner.try_apply(without_checkpointing):
        tuner.raise_to_largest(CHUNK, _up_to(chunks, _SMALL_CHUNK))
        tuner.raise_to_largest(BUDGET, budgets)


def _tune_sampling(tuner: _Tuner, caches: Sequence[int], config: Config, student: Profile) -> None:
    """Turn on `rollout.merge_weights` if the KV cache can spare the memory, and give the cache most of what fits.

    That protects the cache from the micro-batch size, which is raised afterwards. `caches` are its ascending sizes.
    """

    def fraction_of_largest_cache(fraction: float) -> int:
        return _up_to(caches, fraction * tuner.largest_fitting(CACHE, caches))[-1]

    if MERGING in tuner.values and config.rollout.engine == "native" and not student.is_quantized:
        fraction = _MIN_CACHE_FRACTION_WITH_MERGED_LORA if student.has_adapter else _MIN_CACHE_FRACTION
        tuner.try_apply({MERGING: True, CACHE: fraction_of_largest_cache(fraction)})
    # The largest cache would leave nothing for a larger budget's prefill. It later gets what that does not take.
    tuner.try_apply({CACHE: fraction_of_largest_cache(_MIN_CACHE_FRACTION)})


def _multiples(step: int, limit: float) -> Sequence[int]:
    """Return the positive multiples of `step`, up to and including the first that reaches `limit`."""
    count = max(1, math.ceil(limit / step))
    return range(step, step * count + 1, step)


def _up_to(values: Sequence[int], limit: float) -> Sequence[int]:
    """Return the ascending `values` up to and including the first that reaches `limit`."""
    return values[: bisect_left(values, limit) + 1]
