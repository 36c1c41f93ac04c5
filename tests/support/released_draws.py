"""The draws of versions 0.1.0 and 0.2.0, with which a resumed run can be compared with their stored logs."""

import math
from dataclasses import replace

import numpy as np
import torch
from torch.nn.functional import pad

from opsd.rollout.sampler import Sampler
from opsd.rollout.truncation import truncate


def draw_as_released():
    """Make every sampler of this process take its noise from a NumPy generator for each sample."""
    make_plan = Sampler.plan

    def released_plan(sampler, samples, steps, settings):
        starts = [(sample.seed, len(sample.ids)) for sample in samples]

        def draws(logits, step):
            scaled = logits[:, : sampler.vocabulary.width].float() / settings.temperature
            kept = truncate(scaled, settings.top_k, settings.top_p)
            tokens = [_draw(row, seed, length + step) for row, (seed, length) in zip(kept, starts, strict=True)]
            return torch.tensor(tokens)

        plan = make_plan(sampler, samples, steps, settings)
        return replace(plan, draws=draws) if settings.temperature else plan

    Sampler.plan = released_plan


def _draw(logits, seed, position):
    """Choose a row and then a column of the logits, laid out as a square, by the Gumbel-max trick."""
    side = math.isqrt(len(logits) - 1) + 1
    uniform = np.random.default_rng(seed).random((position + 1, 2, side))[position]
    row_noise, column_noise = torch.from_numpy(-np.log(-np.log(1 - uniform)))
    square = pad(logits, (0, side * side - len(logits)), value=-torch.inf).view(side, side)
    row = int((square.logsumexp(-1) + row_noise).argmax())
    return row * side + int((square[row] + column_noise).argmax())
