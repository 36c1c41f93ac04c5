"""Chooses how tokens are drawn: by Triton's kernels where they work, or else in plain torch."""

import torch
from torch import Tensor

from opsd.config import RolloutSettings
from opsd.errors import first_line
from opsd.models import Compiler
from opsd.rollout.draws import Draws, TorchDraws
from opsd.rollout.noise import philox_keys, sample_seed
from opsd.rollout.transfer import send

_TRIAL_ROWS = 8


def fastest_draws(device: torch.device, dtype: torch.dtype, width: int) -> type[Draws]:
    """Return the draws for logits of that type and width."""
    return tried_draws(device, dtype, width) if device.type == "cuda" else TorchDraws


def tried_draws(device: torch.device, dtype: torch.dtype, width: int) -> type[Draws]:
    """Return Triton's draws if they give torch's tokens. Otherwise warn, and return torch's."""
    compiler = Compiler("Tokens are drawn without Triton's kernels, which is slower")
    try:
        from opsd.rollout.triton_draws import TritonDraws
    except ImportError as error:
        compiler.fail(first_line(error))
        return TorchDraws
    expected = _trial(TorchDraws, device, dtype, width)
    if compiler.passes(lambda: _trial(TritonDraws, device, dtype, width), expected, tolerance=0):
        return TritonDraws
    return TorchDraws


def _trial(draws: type[Draws], device: torch.device, dtype: torch.dtype, width: int) -> dict[str, Tensor]:
    """Draw by each of the kernels, from logits with barred ids and with one broken row."""
    logits = 2 * torch.randn(_TRIAL_ROWS, width, generator=torch.Generator().manual_seed(0))
    logits[0, : width // 2] = -torch.inf
    logits[1, -1] = torch.nan
    keys = send(philox_keys([sample_seed(0, 0, "trial", 0, row) for row in range(_TRIAL_ROWS)]), device)
    positions = torch.arange(_TRIAL_ROWS, device=device)

    def tokens(settings: RolloutSettings) -> Tensor:
        return draws(keys, positions, steps=3, settings=settings)(logits.to(device, dtype, copy=True), step=2)

    return {"draw": tokens(RolloutSettings()), "draw with top_p": tokens(RolloutSettings(temperature=0.7, top_p=0.6))}
