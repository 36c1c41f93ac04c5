"""The choice between Triton's kernels and plain torch for drawing tokens."""

import torch
from torch import Tensor

from opsd.config import RolloutSettings
from opsd.errors import first_line
from opsd.models import Compiler
from opsd.rollout.draws import Draws, TorchDraws
from opsd.rollout.noise import philox_keys, sample_seed
from opsd.rollout.transfer import send

_TRIAL_ROWS = 8


def select_draws(device: torch.device, dtype: torch.dtype, width: int) -> type[Draws]:
    """Return the fastest working `Draws` class for logits of this dtype, with `width` logits in a row."""
    if device.type != "cuda":
        return TorchDraws
    return try_triton_draws(device, dtype, width)


def try_triton_draws(device: torch.device, dtype: torch.dtype, width: int) -> type[Draws]:
    """Return `TritonDraws` if it draws the same tokens as `TorchDraws` from random logits.

    If Triton is missing, raises or draws other tokens, warn and fall back to `TorchDraws`.
    """
    compiler = Compiler("Tokens are drawn without Triton's kernels, which is slower")
    try:
        from opsd.rollout.triton_draws import TritonDraws
    except ImportError as error:
        compiler.fail(first_line(error))
        return TorchDraws

    expected = _draw_trial_tokens(TorchDraws, device, dtype, width)
    if compiler.passes(lambda: _draw_trial_tokens(TritonDraws, device, dtype, width), expected, tolerance=0):
        return TritonDraws
    return TorchDraws


def _draw_trial_tokens(
    draws_class: type[Draws], device: torch.device, dtype: torch.dtype, width: int
) -> dict[str, Tensor]:
    """Draw tokens from fixed random logits, so that two `Draws` classes can be compared.

    The draw is made with and without `top_p`, which together run every kernel. The result maps a label for each case to
    its [rows] tokens.
    """
    logits = 2 * torch.randn(_TRIAL_ROWS, width, generator=torch.Generator().manual_seed(0))  # [rows, width]
    logits[0, : width // 2] = -torch.inf  # a row with suppressed ids
    logits[1, -1] = torch.nan  # a row that must be reported as not finite
    seeds = [sample_seed(0, 0, "trial", 0, row) for row in range(_TRIAL_ROWS)]
    keys = send(philox_keys(seeds), device)
    positions = torch.arange(_TRIAL_ROWS, device=device)

    def draw_under(settings: RolloutSettings) -> Tensor:
        draws = draws_class(keys, positions, steps=3, settings=settings)
        return draws(logits.to(device, dtype, copy=True), step=2)

    return {
        "draw": draw_under(RolloutSettings()),
        "draw with top_p": draw_under(RolloutSettings(temperature=0.7, top_p=0.6)),
    }
