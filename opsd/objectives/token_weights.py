"""Each token's share of the loss: a plug-in's weights, and the mean that an objective takes."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from opsd.config import Reduction
from opsd.plugins import Plugin, Sample


def position_decay(samples: Sequence[Sample], *, rate: float = 0.99) -> list[Tensor]:
    """Later tokens count for less, since a teacher is less sure after a long prefix that is not its own."""
    return [rate ** torch.arange(len(sample.ids), dtype=torch.float64) for sample in samples]


@torch.no_grad()
def call_token_weights(plugin: Plugin, samples: Sequence[Sample]) -> list[Tensor]:
    """Call a token weights function, check its answer, and return [tokens] for each sample."""
    with plugin.blamed():
        given: Any = plugin.target(samples)
        weights = [torch.as_tensor(entry, dtype=torch.float64).cpu() for entry in given] if given is not None else []
    if len(weights) != len(samples):
        raise plugin.error(f"should return one entry for each of {len(samples)} samples, and returned {len(weights)}")
    for sample, weight in zip(samples, weights, strict=True):
        whose = f"a sample of row {sample.row['id']}, which has {len(sample.ids)} tokens"
        if weight.shape not in ((), (len(sample.ids),)):
            raise plugin.error(f"returned weights of shape {list(weight.shape)} for {whose}")
        if not weight.isfinite().all():
            raise plugin.error(f"gave a weight that is NaN or infinite for {whose}")
    # Copied, since a view would carry all of its base to the other ranks.
    return [weight.detach().expand(len(sample.ids)).clone() for sample, weight in zip(samples, weights, strict=True)]


def shares(reduction: Reduction, routed: Sequence[Sample], mini_batches: int) -> dict[int, float]:
    """Return what a token of each sample counts for, by the sample's index.

    `routed` has an objective's samples in one update, from all ranks.
    """
    if reduction == "sum":  # the weights are of the whole step, of which each update sees a part
        return {sample.index: mini_batches for sample in routed}
    if reduction == "sample_mean":
        return {sample.index: 1 / (len(routed) * len(sample.ids)) for sample in routed}
    tokens = sum(len(sample.ids) for sample in routed)
    return {sample.index: 1 / tokens for sample in routed}
