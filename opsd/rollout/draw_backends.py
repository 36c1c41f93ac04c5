"""Chooses how tokens are drawn: by Triton's kernels where they work, or else in plain torch."""

import logging
from subprocess import CalledProcessError

import torch

from opsd.config import RolloutSettings
from opsd.errors import first_line, is_out_of_memory
from opsd.rollout.draws import Draws, TorchDraws
from opsd.rollout.noise import philox_keys, sample_seed
from opsd.rollout.transfer import send

log = logging.getLogger(__name__)

_TRIAL_ROWS = 8
_TRIAL_SETTINGS = ({}, {"temperature": 0.7, "top_p": 0.6})


def fastest_draws(device: torch.device, dtype: torch.dtype, width: int) -> type[Draws]:
    """Return the draws for logits of that type and width."""
    if device.type != "cuda":
        return TorchDraws
    return _tried_triton_draws(device, dtype, width) or TorchDraws


def _tried_triton_draws(device: torch.device, dtype: torch.dtype, width: int) -> type[Draws] | None:
    """Return Triton's draws if they pass a trial. They compile for the GPU at hand, which needs a C compiler."""
    try:
        from triton.errors import TritonError

        from opsd.rollout.triton_draws import TritonDraws
    except ImportError as error:
        problem = first_line(error)
    else:
        try:
            if draws_as_torch_does(TritonDraws, device, dtype, width):
                return TritonDraws
            problem = "their tokens are not torch's"
        except (TritonError, RuntimeError, CalledProcessError) as error:
            if is_out_of_memory(error):
                raise
            problem = first_line(error)
    log.warning(f"Tokens are drawn without Triton's kernels, which is slower: {problem}")
    return None


def draws_as_torch_does(draws: type[Draws], device: torch.device, dtype: torch.dtype, width: int) -> bool:
    """Return whether the same seeds give the same tokens, from logits with barred ids and with one broken row."""
    logits = 2 * torch.randn(_TRIAL_ROWS, width, generator=torch.Generator().manual_seed(0))
    logits[0, : width // 2] = -torch.inf
    logits[1, -1] = torch.nan
    keys = send(philox_keys([sample_seed(0, 0, "trial", 0, row) for row in range(_TRIAL_ROWS)]), device)
    positions = torch.arange(_TRIAL_ROWS, device=device)
    for changes in _TRIAL_SETTINGS:
        settings = RolloutSettings.model_validate(changes)
        found = draws(keys, positions, 3, settings)(logits.to(device, dtype, copy=True), 2)
        expected = TorchDraws(keys, positions, 3, settings)(logits.to(device, dtype, copy=True), 2)
        if not torch.equal(found, expected):
            return False
    return True
