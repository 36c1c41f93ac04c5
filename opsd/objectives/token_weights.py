"""Two factors of a token's weight in the loss: a token-weight plug-in's result, and the objective's reduction."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from opsd.config import Reduction
from opsd.plugins import Plugin, Sample


def position_decay(samples: Sequence[Sample], *, rate: float = 0.99) -> list[Tensor]:
    """Weigh the token at position `t` of each sample by `rate ** t`, counting from 0.

    Later tokens count for less, because a teacher is less reliable after a long prefix that it did not write itself.
    """
    return [rate ** torch.arange(len(sample.ids), dtype=torch.float64) for sample in samples]


@torch.no_grad()
def call_token_weights(plugin: Plugin, samples: Sequence[Sample]) -> list[Tensor]:
    """Call a token-weight function, and return its weights as float64 [tokens] on the CPU for each sample.

    For each sample, the function may give one weight for each token, or one number for all of them.

    Raises:
        UserError: If the function fails, or if its weights have the wrong number or shape, or are not finite.
    """
    weights = []
    with plugin.reporting_failures():
        returned: Any = plugin.target(samples)
        if returned is not None:
            weights = [torch.as_tensor(entry, dtype=torch.float64).cpu() for entry in returned]
    if len(weights) != len(samples):
        raise plugin.error(f"should return one entry for each of {len(samples)} samples, and returned {len(weights)}")

    token_weights = []
    for sample, weight in zip(samples, weights, strict=True):
        length = len(sample.ids)
        description = f"a sample of row {sample.row['id']}, which has {length} tokens"
        if weight.shape not in ((), (length,)):
            raise plugin.error(f"returned weights of shape {list(weight.shape)} for {description}")
        if not weight.isfinite().all():
            raise plugin.error(f"gave a weight that is NaN or infinite for {description}")
        # The weights are copied, because sending a view to the other ranks would send the whole tensor behind it.
        token_weights.append(weight.detach().expand(length).clone())
    return token_weights


def reduction_factors(reduction: Reduction, token_counts: Mapping[int, int], mini_batch_count: int) -> dict[int, float]:
    """Return the factor for each sample's token losses that makes their sum the objective's reduced loss.

    - `token_mean`: 1 / (tokens of all samples), so that every token counts equally.
    - `sample_mean`: 1 / (samples * tokens of this sample), so that every sample counts equally.
    - `sum`: the number of mini-batches, since the weights are meant for the whole step and an update sees only a part.

    Args:
        reduction: One of those three.
        token_counts: The trained tokens of each of the objective's samples in one update, over all ranks, by
            `Sample.index`. The result has the same keys.
        mini_batch_count: The number of mini-batches in the step.
    """
    if not token_counts:
        return {}
    if reduction == "sum":
        return dict.fromkeys(token_counts, mini_batch_count)
    if reduction == "sample_mean":
        return {index: 1 / (len(token_counts) * count) for index, count in token_counts.items()}
    total_tokens = sum(token_counts.values())
    return dict.fromkeys(token_counts, 1 / total_tokens)
