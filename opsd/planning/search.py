"""The search, by branch and bound, for the cheapest change of settings under which a run fits in memory."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from opsd.config import Config
from opsd.planning.auto import choose_auto_values
from opsd.planning.cluster import Cluster
from opsd.planning.memory import estimate
from opsd.planning.options import SettingsChange, memory_saving_options
from opsd.planning.settings import BUDGET, CACHE, CHECKPOINTING, CHUNK, MERGING, auto_keys, override_settings
from opsd.planning.workload import Workload

_NO_CHANGE = SettingsChange({}, cost=0)


class Suggestion(NamedTuple):
    """A change of settings that makes a run fit."""

    settings: Mapping[str, Any]  # by dotted key
    peak: float  # the bytes that the fullest device then needs


def cheapest_change(workload: Workload, config: Config, cluster: Cluster) -> Suggestion | None:
    """Find the change of settings that makes a run fit in memory with the least slowdown, or None if there is none.

    Settings that are `auto` stay `auto` in the suggestion, and its peak is that with their newly chosen values.
    """
    # Whatever `auto` would have to give up has a cost too, so the search starts those settings from ordinary values.
    ordinary_values = {
        BUDGET: config.train.token_budget,
        CACHE: config.rollout.cache_tokens,
        CHECKPOINTING: False,
        MERGING: False,
        CHUNK: config.loss.chunk_size,
    }
    auto_values = {key: ordinary_values[key] for key in auto_keys(config, cluster.has_gpus)}
    best = _branch_and_bound(workload, override_settings(config, auto_values), cluster)
    if best is None:
        return None

    settings = {key: value for key, value in best.settings.items() if key not in auto_values}
    settled_config, _ = choose_auto_values(workload, override_settings(config, settings), cluster)
    return Suggestion(settings, estimate(workload, settled_config, cluster).peak)


def _branch_and_bound(workload: Workload, config: Config, cluster: Cluster) -> SettingsChange | None:
    """Return the cheapest combination of memory-saving options that makes a config without `auto` fit, or None."""
    # Each decision is a list of alternatives, from no change to the one that saves most.
    decisions = []
    for alternatives in memory_saving_options(workload, config, cluster.ranks):
        if alternatives:
            decisions.append([_NO_CHANGE, *alternatives])

    def fits(changes: Sequence[SettingsChange]) -> bool:
        return estimate(workload, override_settings(config, _combine(changes).settings), cluster).fits

    def search(decided: list[SettingsChange], best: SettingsChange | None) -> SettingsChange | None:
        """Return the cheapest fitting combination that begins with `decided`, or `best` if none is cheaper."""
        combined = _combine(decided)
        if best is not None and combined.cost >= best.cost:
            return best
        if fits(decided):
            return combined

        undecided = decisions[len(decided) :]
        # If the run does not fit with the largest saving of every remaining decision, it fits with none.
        largest_savings = [alternatives[-1] for alternatives in undecided]
        if undecided and fits(decided + largest_savings):
            for alternative in undecided[0]:
                best = search([*decided, alternative], best)
        return best

    return search([], None)


def _combine(changes: Sequence[SettingsChange]) -> SettingsChange:
    """Merge several changes of settings into one, whose cost is the sum of theirs."""
    settings: dict[str, Any] = {}
    for change in changes:
        settings.update(change.settings)
    return SettingsChange(settings, sum(change.cost for change in changes))
