"""Chooses next tokens so that a sample depends on its own seed, and not on its batch, rank or device."""

import hashlib
import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad


def sample_seed(seed: int, step: int, example_id: str | int, repeat: int, sample: int) -> int:
    """`repeat` counts the step's earlier examples with the same id."""
    return int.from_bytes(hashlib.sha256(repr((seed, step, example_id, repeat, sample)).encode()).digest()[:16])


def truncate(logits: Tensor, top_k: int | None, top_p: float) -> Tensor:
    """Keeps the likeliest `top_k`, and of those the fewest that hold `top_p` of their mass. Ties all stay."""
    if top_k is None and top_p == 1:
        return logits
    ranked = logits.topk(min(top_k or logits.shape[1], logits.shape[1])).values
    if top_p < 1:
        shares = ranked.softmax(-1)
        ranked = ranked.masked_fill(shares.cumsum(-1) - shares >= top_p, torch.inf)
    return logits.masked_fill(logits < ranked.amin(-1, keepdim=True), -torch.inf)


def draw_tokens(logits: Tensor, generators: Sequence[np.random.Generator]) -> Tensor:
    """One id a row from softmax(logits), by the Gumbel-max trick: first a block of ids, then an id in the block.

    Two levels need 2 * sqrt(vocabulary) random numbers a token, few enough to draw on the host. Unlike a search of
    the cumulative sum, the choice seldom changes when the logits are rounded differently.
    """
    rows, width = logits.shape
    side = math.isqrt(width - 1) + 1
    noise = torch.from_numpy(np.stack([generator.gumbel(size=(2, side)) for generator in generators])).to(logits)
    blocks = pad(logits, (0, side * side - width), value=-torch.inf).view(rows, side, side)
    block = (blocks.logsumexp(-1) + noise[:, 0]).argmax(-1)
    chosen = blocks.take_along_dim(block[:, None, None], dim=1)[:, 0]
    return block * side + (chosen + noise[:, 1]).argmax(-1)
