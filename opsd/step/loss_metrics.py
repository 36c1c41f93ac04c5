"""The loss's metrics: means over a step's tokens, overall, for each data source, and for each range of positions.

The sums behind them are kept in buckets: one for each source, followed by one for each range in `POSITION_SPANS`. Every
token is therefore in two buckets, one of each kind.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import numpy as np
import torch
from torch import Tensor

from opsd.config import Routing
from opsd.distributed import World
from opsd.objectives import DIVERGENCE_METRICS, Term, TokenOrigin, TokenStats
from opsd.reporting import POSITION_SPANS, TokenDetails

# The last position of each range in `POSITION_SPANS` but the open-ended one, counting from 1.
_POSITION_RANGE_ENDS = [int(label.rpartition("-")[2]) for label in POSITION_SPANS[:-1]]

Sums = dict[str, np.ndarray]


@dataclass(frozen=True)
class LossTotals:
    """The sums of one update's losses and metrics over the tokens of all ranks."""

    sums: Sums  # [buckets] for each loss, metric and token count
    means: Sums  # a (sum, count) pair for each further metric, such as those that plug-ins log

    @property
    def loss(self) -> float:
        """The update's total loss."""
        position_buckets = slice(-len(POSITION_SPANS), None)  # together they have each token once
        totals = {name: bucket_sums[position_buckets].sum() for name, bucket_sums in self.sums.items()}
        return _total_loss(totals)


@dataclass(frozen=True)
class UpdateResult:
    """The outcome of one optimizer step, for the metrics and the report."""

    totals: LossTotals
    details: TokenDetails | None  # only on the steps that the report shows in detail
    micro_batches: int
    grad_norm: float
    learning_rate: float


class TokenSums:
    """An accumulator of per-token losses and metrics over an update. The sums stay on the device until its end."""

    def __init__(self, source_names: Sequence[str]) -> None:
        self._source_names = source_names
        self._names: list[str] = []
        self._sums: list[Tensor] = []  # [names, buckets] for each micro-batch
        self._means: list[dict[str, tuple[Tensor, int]]] = []

    def add(self, stats: TokenStats, origins: Sequence[TokenOrigin]) -> None:
        """Sum one micro-batch's per-token losses and metrics into their buckets, with a single matrix product.

        Args:
            stats: The values of each token.
            origins: The sample and the positions that those tokens come from, in the same order.
        """
        if not origins:
            return

        def to_device(flags: np.ndarray) -> Tensor:
            return torch.from_numpy(flags).to(stats.divergence.device, non_blocking=True).double()

        # The denominators of the means: the tokens that the teacher scored, those whose student entropy is known, and
        # all tokens.
        is_counted = {
            "scored": [origin.scored for origin in origins],
            "measured": [origin.scored or not origin.sample.is_reference for origin in origins],
            "trained": [True] * len(origins),
        }
        lengths = [len(origin.positions) for origin in origins]
        membership = to_device(self._bucket_membership(origins))  # [tokens, buckets]
        counts = to_device(np.repeat(list(is_counted.values()), lengths, axis=1))  # [3, tokens]

        values = {f"loss/{name}": losses for name, losses in stats.losses.items()}
        values |= stats.metrics
        self._names = [*values, *is_counted]
        rows = torch.stack([*values.values(), *counts])  # [names, tokens]
        self._sums.append(rows @ membership)
        self._means.append(stats.means)

    def sum_over_ranks(self, world: World) -> LossTotals:
        """Return the update's sums over all micro-batches and all ranks. Every rank must call this."""
        rows = torch.stack(self._sums).sum(0).tolist() if self._sums else []  # [names, buckets]
        local_sums = dict(zip(self._names, rows, strict=True))
        host_means = []
        for means in self._means:
            host_means.append({name: (total.item(), count) for name, (total, count) in means.items()})
        local_means = _sum_by_name(host_means)

        results_by_rank = world.all_gather((local_sums, local_means))
        return LossTotals(
            sums=_sum_by_name(sums for sums, _ in results_by_rank),
            means=_sum_by_name(means for _, means in results_by_rank),
        )

    def _bucket_membership(self, origins: Sequence[TokenOrigin]) -> np.ndarray:
        """Return a boolean [tokens, buckets] matrix that marks each token's data source and its range of positions."""
        lengths = [len(origin.positions) for origin in origins]
        origin_sources = [self._source_names.index(origin.example.source) for origin in origins]
        token_sources = np.repeat(origin_sources, lengths)  # [tokens]
        is_from_source = token_sources[:, None] == np.arange(len(self._source_names))

        positions = np.concatenate([origin.positions for origin in origins]) + 1  # [tokens], counting from 1
        token_ranges = np.searchsorted(_POSITION_RANGE_ENDS, positions)
        is_in_range = token_ranges[:, None] == np.arange(len(POSITION_SPANS))
        return np.hstack([is_from_source, is_in_range])


def loss_metrics(
    updates: Sequence[UpdateResult],
    source_names: Sequence[str],
    terms: Mapping[str, Term],
    routing: Routing,
    unavailable: tuple[str, ...],
) -> dict[str, float]:
    """Return a step's metrics of the loss and the optimizer. Losses and the gradient norm are means over its updates.

    Args:
        updates: The results of the step's updates.
        source_names: The names of the training files and datasets. With several, each gets metrics of its own.
        terms: All of the run's terms. With several, each objective's loss is reported too.
        routing: The routing of this step, which names its objectives.
        unavailable: The metrics to leave out, because a served teacher's few logprobs cannot provide them.
    """
    sums = _sum_by_name(update.totals.sums for update in updates)
    for name in sums:
        if name.startswith("loss/"):
            sums[name] = sums[name] / len(updates)

    step_sums = _sum_buckets(sums, 0, len(source_names))  # the sources' buckets together have each token once
    metrics = {"loss": _total_loss(step_sums)}
    metrics |= _token_means(step_sums)
    if len(terms) > 1:
        for name in routing.objectives:
            metrics[f"loss/{name}"] = step_sums[f"loss/{name}"]
    if len(source_names) > 1:
        metrics |= _source_metrics(sums, source_names, step_tokens=step_sums["trained"])
    metrics |= _position_metrics(sums, first_bucket=len(source_names))
    metrics = {name: value for name, value in metrics.items() if not name.endswith(unavailable)}

    further_means = _sum_by_name(update.totals.means for update in updates)
    for name, (total, count) in sorted(further_means.items()):
        if count:
            metrics[name] = float(total / count)

    metrics["micro_batches"] = sum(update.micro_batches for update in updates)
    metrics["grad_norm"] = fmean(update.grad_norm for update in updates)
    metrics["learning_rate"] = updates[0].learning_rate
    return metrics


def _source_metrics(sums: Sums, source_names: Sequence[str], step_tokens: float) -> dict[str, float]:
    """Return the loss and the token means of each data source that has tokens in this step."""
    metrics = {}
    for bucket, source in enumerate(source_names):
        source_sums = _sum_buckets(sums, bucket, bucket + 1)
        source_tokens = source_sums["trained"]
        if not source_tokens:
            continue
        # The losses are weighted for a mean over the whole step, so they are rescaled to this source's tokens.
        metrics[f"source/{source}/loss"] = _total_loss(source_sums) * step_tokens / source_tokens
        for name, mean in _token_means(source_sums).items():
            metrics[f"source/{source}/{name}"] = mean
    return metrics


def _position_metrics(sums: Sums, first_bucket: int) -> dict[str, float]:
    """Return the mean forward and reverse KL for each range of positions within a completion."""
    metrics = {}
    for bucket, label in enumerate(POSITION_SPANS, start=first_bucket):
        range_sums = _sum_buckets(sums, bucket, bucket + 1)
        for name, mean in _token_means(range_sums).items():
            if name.startswith("kl/"):
                metrics[f"position/{label}/{name}"] = mean
    return metrics


def _sum_buckets(sums: Sums, start: int, stop: int) -> Mapping[str, float]:
    """Add up the buckets from `start` to `stop` for each name. The result gives 0 for a name that has no sums."""
    totals = {name: float(bucket_sums[start:stop].sum()) for name, bucket_sums in sums.items()}
    return defaultdict(float, totals)


def _sum_by_name(parts: Iterable[Mapping[str, Any]]) -> Sums:
    """Add several dictionaries of arrays key by key. A key that a dictionary lacks counts as zero."""
    totals: Sums = {}
    for part in parts:
        for name, values in part.items():
            totals[name] = totals.get(name, 0) + np.asarray(values, float)
    return totals


def _total_loss(sums: Mapping[str, float]) -> float:
    """Add up the weighted losses of all objectives, which are the entries named `loss/OBJECTIVE`."""
    return float(sum(value for name, value in sums.items() if name.startswith("loss/")))


def _token_means(sums: Mapping[str, float]) -> dict[str, float]:
    """Divide each metric's sum by the number of tokens for which it is known, omitting a metric that has none.

    The student's entropy is known for every sampled token, and the other metrics only where the teacher scored.
    """
    means = {}
    for name in DIVERGENCE_METRICS:
        token_count = sums["measured"] if name == "entropy/student" else sums["scored"]
        if token_count:
            means[name] = sums[name] / token_count
    return means
