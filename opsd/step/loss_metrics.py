"""The loss's metrics: means over the step's tokens, and over those of each source and each span of positions."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import one_hot

from opsd.distributed import World, learning_rate_at
from opsd.objectives import METRICS, TokenOrigin, TokenStats
from opsd.reporting import POSITIONS, TokenDetails
from opsd.setup.run import Components

_SPAN_ENDS = [int(span.rpartition("-")[2]) for span in POSITIONS[:-1]]

Sums = dict[str, np.ndarray]


@dataclass(frozen=True)
class Scores:
    """What the loss measured in one update, over all ranks."""

    sums: Sums  # each has an entry for every source, and then for every span
    means: Sums  # each has a sum and a count
    details: TokenDetails | None  # on the steps that the report explains
    micro_batches: int
    grad_norm: float = 0.0

    @property
    def loss(self) -> float:
        return _loss({name: sums[-len(POSITIONS) :].sum() for name, sums in self.sums.items()})


class TokenSums:
    """Adds up each of the loss's values over an update. The sums stay on the device until they are all there."""

    def __init__(self, sources: Sequence[str]) -> None:
        self._sources = sources
        self._sums: dict[str, Tensor] = {}
        self._means: list[dict[str, tuple[Tensor, int]]] = []

    def add(self, stats: TokenStats, origins: Sequence[TokenOrigin]) -> None:
        if not origins:
            return
        sources = torch.tensor([self._sources.index(each.example.source) for each in origins])
        spans = torch.tensor([bisect_left(_SPAN_ENDS, each.position + 1) for each in origins])
        membership = torch.cat([one_hot(sources, len(self._sources)), one_hot(spans, len(POSITIONS))], dim=1)
        membership = membership.to(stats.divergence)
        counts = {
            "scored": torch.tensor([each.scored for each in origins]),
            "measured": torch.tensor([each.scored or not each.sample.is_reference for each in origins]),
            "trained": torch.ones(len(origins)),
        }
        losses = {f"loss/{name}": values for name, values in stats.losses.items()}
        for name, values in (losses | stats.metrics | counts).items():
            self._sums[name] = self._sums.get(name, 0) + values.to(membership) @ membership
        self._means.append(stats.means)

    def over_ranks(self, world: World) -> tuple[Sums, Sums]:
        means = _added({name: (total.item(), count) for name, (total, count) in each.items()} for each in self._means)
        ranks = world.all_gather(({name: sums.tolist() for name, sums in self._sums.items()}, means))
        return _added(sums for sums, _ in ranks), _added(means for _, means in ranks)


def loss_metrics(components: Components, step: int, updates: Sequence[Scores]) -> dict[str, float]:
    """Losses and the gradient's norm are means over the step's updates."""
    config, sources = components.config, components.data.train.names
    sums = _added(each.sums for each in updates)
    sums |= {name: each / len(updates) for name, each in sums.items() if name.startswith("loss/")}

    def over(entries: slice) -> Mapping[str, float]:
        return defaultdict(float, {name: float(each[entries].sum()) for name, each in sums.items()})

    whole = over(slice(len(sources)))
    metrics = {"loss": _loss(whole), **_means(whole)}
    if len(components.method.terms) > 1:
        metrics |= {f"loss/{name}": whole[f"loss/{name}"] for name in config.routing_at(step).objectives}
    for at, source in enumerate(sources):
        if len(sources) > 1 and (own := over(slice(at, at + 1)))["trained"]:
            values = {"loss": _loss(own) * whole["trained"] / own["trained"], **_means(own)}
            metrics |= {f"source/{source}/{name}": value for name, value in values.items()}
    for at, span in enumerate(POSITIONS, start=len(sources)):
        means = _means(over(slice(at, at + 1)))
        metrics |= {f"position/{span}/{name}": mean for name, mean in means.items() if name.startswith("kl/")}
    further = sorted(_added(each.means for each in updates).items())
    if components.models.served:  # a few log-probabilities do not give it
        metrics = {name: value for name, value in metrics.items() if not name.endswith("entropy/teacher")}
    return metrics | {
        **{name: float(total / count) for name, (total, count) in further if count},
        "micro_batches": sum(each.micro_batches for each in updates),
        "grad_norm": fmean(each.grad_norm for each in updates),
        "learning_rate": learning_rate_at(step, components.order.steps, config.train),
    }


def _added(parts: Iterable[Mapping[str, Any]]) -> Sums:
    total: Sums = {}
    for part in parts:
        total |= {name: total.get(name, 0) + np.asarray(values, float) for name, values in part.items()}
    return total


def _loss(sums: Mapping[str, float]) -> float:
    return float(sum(value for name, value in sums.items() if name.startswith("loss/")))


def _means(sums: Mapping[str, float]) -> dict[str, float]:
    """The student's entropy is known for every sampled token. The rest are known only where the teacher scored."""
    counts = {name: sums["measured" if name == "entropy/student" else "scored"] for name in METRICS}
    return {name: sums[name] / count for name, count in counts.items() if count}
