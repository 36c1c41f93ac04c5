"""Finds the cheapest change of settings under which a run fits, by branch and bound."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from opsd.config import Config
from opsd.planning.auto import settle_auto
from opsd.planning.cluster import Cluster
from opsd.planning.memory import estimate
from opsd.planning.options import Change, options
from opsd.planning.settings import BUDGET, CACHE, CHECKPOINTING, CHUNK, MERGING, changed, open_settings
from opsd.planning.workload import Workload


class Suggestion(NamedTuple):
    settings: Mapping[str, Any]
    peak: float


def cheapest_change(workload: Workload, config: Config, cluster: Cluster) -> Suggestion | None:
    """None if no settings would do. `config` may have `auto`, which is settled anew under each change."""
    # What `auto` would have to give up has a cost too, so the search starts from ordinary values.
    defaults = {
        BUDGET: config.train.token_budget,
        CACHE: config.rollout.cache_tokens,
        CHECKPOINTING: False,
        MERGING: False,
        CHUNK: config.loss.chunk_size,
    }
    auto = {key: defaults[key] for key in open_settings(config, cluster.has_gpus)}
    start = changed(config, auto)
    choices = [[Change({}, 0), *each] for each in options(workload, start, cluster.ranks) if each]

    def fits(changes: Sequence[Change]) -> bool:
        return estimate(workload, changed(start, _joined(changes).settings), cluster).fits

    def extended(taken: list[Change], best: Change | None) -> Change | None:
        if best and _joined(taken).cost >= best.cost:
            return best
        if fits(taken):
            return _joined(taken)
        # Each choice's last option saves most. If those do not fit, no others will.
        if (rest := choices[len(taken) :]) and fits([*taken, *(each[-1] for each in rest)]):
            for option in rest[0]:
                best = extended([*taken, option], best)
        return best

    if not (found := extended([], None)):
        return None
    settings = {key: value for key, value in found.settings.items() if key not in auto}
    settled, _ = settle_auto(workload, changed(config, settings), cluster)
    return Suggestion(settings, estimate(workload, settled, cluster).peak)


def _joined(changes: Sequence[Change]) -> Change:
    settings = {key: value for each in changes for key, value in each.settings.items()}
    return Change(settings, sum(each.cost for each in changes))
