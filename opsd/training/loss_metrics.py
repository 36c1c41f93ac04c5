"""The loss's metrics: means over the step's tokens, and over those of each source and each span of positions."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from opsd.config import Routing
from opsd.distributed import World
from opsd.objectives import METRICS, TokenOrigin, TokenStats
from opsd.reporting import POSITIONS
from opsd.types import Weights

_SPAN_ENDS = [int(span.rpartition("-")[2]) for span in POSITIONS[:-1]]


class TokenSums:
    """Adds up each of the loss's values over a step. The sums stay on the device until they are all there."""

    def __init__(self, sources: Sequence[str]) -> None:
        self._sources = sources
        self._sums: dict[str, Tensor] = {}  # each has an entry for every source, and then for every span

    def add(self, stats: TokenStats, origins: Sequence[TokenOrigin]) -> None:
        sources = torch.tensor([self._sources.index(each.example.source) for each in origins])
        spans = torch.tensor([bisect_left(_SPAN_ENDS, each.position + 1) for each in origins])
        membership = torch.cat([one_hot(sources, len(self._sources)), one_hot(spans, len(POSITIONS))], dim=1)
        membership = membership.to(stats.divergence)
        counts = {
            "scored": torch.tensor([each.weights.needs_teacher for each in origins]),
            "sampled": torch.tensor([not each.weights.sft for each in origins]),
            "trained": torch.ones(len(origins)),
        }
        for name, values in (stats.losses | stats.metrics | counts).items():
            self._sums[name] = self._sums.get(name, 0) + values.to(membership) @ membership

    def metrics(self, world: World, routing: Routing) -> dict[str, float]:
        """Over all ranks."""
        by_source = {source: defaultdict[str, float](float) for source in self._sources}
        by_span = {span: defaultdict[str, float](float) for span in POSITIONS}
        whole = defaultdict[str, float](float)
        for shard in world.all_gather({name: sums.tolist() for name, sums in self._sums.items()}):
            for name, sums in shard.items():
                whole[name] += sum(sums[: len(by_source)])
                for part, value in zip([*by_source.values(), *by_span.values()], sums, strict=True):
                    part[name] += value

        metrics = {"loss": _loss(whole), **_means(whole)}
        if len(routing.objectives) > 1:
            metrics |= {f"loss/{name}": whole[name] for name in Weights._fields if name in routing.objectives}
        for source, own in by_source.items():
            if len(by_source) > 1 and own["trained"]:
                values = {"loss": _loss(own) * whole["trained"] / own["trained"], **_means(own)}
                metrics |= {f"source/{source}/{name}": value for name, value in values.items()}
        for span, own in by_span.items():
            metrics |= {f"position/{span}/{name}": mean for name, mean in _means(own).items() if name.startswith("kl/")}
        return metrics


def _loss(sums: Mapping[str, float]) -> float:
    return sum(sums[objective] for objective in Weights._fields)


def _means(sums: Mapping[str, float]) -> dict[str, float]:
    """The student's entropy is known for every sampled token. The rest are known only where the teacher scored."""
    counts = {name: sums["sampled" if name == "entropy/student" else "scored"] for name in METRICS}
    return {name: sums[name] / count for name, count in counts.items() if count}
