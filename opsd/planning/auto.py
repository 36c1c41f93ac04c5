"""Chooses the values of the settings that are `auto`: the fastest ones that fit."""

import math
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from typing import Any

from opsd.config import Config
from opsd.planning.cluster import Cluster
from opsd.planning.memory import Plan, estimate
from opsd.planning.phases import Rank
from opsd.planning.profile import Profile
from opsd.planning.settings import BUDGET, CACHE, CHECKPOINTING, CHUNK, LEANEST, MERGING, changed, open_settings
from opsd.planning.sizes import best_budget, best_chunk, good_budget
from opsd.planning.workload import Workload

_BUDGET_STEP = 256
_CACHE_STEP = 1024
_CHUNKS = [2**power for power in range(6, 14)]
_POOR_CHUNK = 256
_GOOD_CHUNK = 1024

# Decoding takes steps in inverse proportion to a cache that is too small, so these are the shares of it that a gain
# elsewhere must leave. Merging LoRA saves two products in three, which is worth far more than joining projections.
_CACHE_LEFT = 0.9
_CACHE_LEFT_BY_MERGED_LORA = 2 / 3

# By how much a phase that does not fit with the leanest values may still grow, where that buys speed.
_GROWTH_OF_AN_OVERFLOW = 1.02


def settle_auto(workload: Workload, config: Config, cluster: Cluster) -> tuple[Config, dict[str, Any]]:
    """Return the config with a value for each `auto`, and those values.

    All start at their leanest, and are raised in the order of the time that they save. The result depends on the
    arguments alone.
    """
    choice = _Choice(workload, config, cluster)
    if not choice.values:
        return config, {}
    rank = Rank(workload, config, cluster, 0)
    budgets = _multiples(_BUDGET_STEP, best_budget(workload, config, cluster))
    chunks = [chunk for chunk in _CHUNKS if chunk <= best_chunk(workload, cluster)]
    caches = _multiples(_CACHE_STEP, rank.useful_cache())

    _fill_the_device(choice, _up_to(budgets, good_budget(workload, config, cluster)), chunks)
    _make_room_to_sample(choice, caches, config, workload.student)
    # Both give less with each doubling, so neither may take all the room before the other has had some.
    for share in (1 / 4, 1 / 2, 1):
        choice.take_largest(CHUNK, _up_to(chunks, share * chunks[-1]))
        choice.take_largest(BUDGET, _up_to(budgets, share * budgets[-1]))
    choice.take_largest(CACHE, caches)
    return changed(config, choice.values), choice.values


class _Choice:
    """The values so far. A change is taken only if the run still fits, and only of settings that are `auto`."""

    def __init__(self, workload: Workload, config: Config, cluster: Cluster) -> None:
        self._workload = workload
        self._config = config
        self._cluster = cluster
        self._overflows: dict[str, float] = {}  # the bytes allowed to a phase that cannot fit
        self.values = {key: LEANEST[key] for key in open_settings(config, cluster.has_gpus)}

    def take(self, changes: Mapping[str, Any]) -> bool:
        """Make all of the changes or none, and return whether they were made."""
        fits = self._fits(changes)
        if fits:
            self.values = self._with(changes)
        return fits

    def largest(self, key: str, ascending: Sequence[int]) -> int:
        """Return the largest of the values that fits, or the smallest if none does."""
        # The top is tried first: a step of one micro-batch holds no sum of gradients, so it can fit where two do not.
        if key not in self.values or self._fits({key: ascending[-1]}):
            return ascending[-1]
        first_too_large = bisect_left(ascending, True, key=lambda value: not self._fits({key: value}))
        return ascending[max(0, first_too_large - 1)]

    def take_largest(self, key: str, ascending: Sequence[int]) -> None:
        if key in self.values:
            self.take({key: max(self.values[key], self.largest(key, ascending))})

    def allow_overflows(self) -> None:
        """Accept the phases that do not fit as they are. The plan may be wrong about them, and the rest can be fast."""
        for phase, size in self._plan({}).phases.items():
            if size > self._cluster.memory:
                self._overflows[phase] = _GROWTH_OF_AN_OVERFLOW * size

    def _fits(self, changes: Mapping[str, Any]) -> bool:
        phases = self._plan(changes).phases
        return all(size <= self._overflows.get(phase, self._cluster.memory) for phase, size in phases.items())

    def _plan(self, changes: Mapping[str, Any]) -> Plan:
        return estimate(self._workload, changed(self._config, self._with(changes)), self._cluster)

    def _with(self, changes: Mapping[str, Any]) -> dict[str, Any]:
        return {key: changes.get(key, value) for key, value in self.values.items()}


def _fill_the_device(choice: _Choice, budgets: Sequence[int], chunks: Sequence[int]) -> None:
    """Reach the last of `budgets`, which keeps the device busy, and do without checkpointing if that allows."""
    unchecked = {CHECKPOINTING: False, BUDGET: budgets[-1], CHUNK: _up_to(chunks, _GOOD_CHUNK)[-1]}
    if choice.take(unchecked):  # so a run with room to spare never traces a checkpointed pass
        return
    choice.allow_overflows()
    if not choice.take(unchecked):
        choice.take_largest(CHUNK, _up_to(chunks, _POOR_CHUNK))
        choice.take_largest(BUDGET, budgets)


def _make_room_to_sample(choice: _Choice, caches: Sequence[int], config: Config, student: Profile) -> None:
    """Merge the weights if the cache can spare their room, and hold the cache's room against a larger budget."""
    if MERGING in choice.values and config.rollout.engine == "native" and not student.is_quantized:
        share = _CACHE_LEFT_BY_MERGED_LORA if student.has_adapter else _CACHE_LEFT
        choice.take({MERGING: True, CACHE: _up_to(caches, share * choice.largest(CACHE, caches))[-1]})
    # All that fits would leave nothing for a larger budget's prefill. The cache gets back what that does not take.
    choice.take({CACHE: _up_to(caches, _CACHE_LEFT * choice.largest(CACHE, caches))[-1]})


def _multiples(step: int, most: float) -> Sequence[int]:
    """Return the multiples of `step`, up to the first that reaches `most`."""
    return range(step, step * max(1, math.ceil(most / step)) + 1, step)


def _up_to(ascending: Sequence[int], most: float) -> Sequence[int]:
    """Return the values up to the first that reaches `most`."""
    return ascending[: bisect_left(ascending, most) + 1]
