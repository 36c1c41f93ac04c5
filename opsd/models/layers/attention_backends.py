"""Chooses the attention kernel for a device. A GPU's is first tried against plain torch."""

import logging
from functools import cache

import torch
from torch import Tensor

from opsd.errors import first_line, is_out_of_memory
from opsd.models.layers.attention_kernels import AttentionBackend, Blockwise, CpuFlash, Sequences
from opsd.models.layers.compiling import Results, first_mismatch
from opsd.models.layers.cuda_attention import CudaEfficient, CudaFlash

log = logging.getLogger(__name__)

# The share by which a kernel's result may differ from plain torch's. A mask that is off by one key differs by more.
_TOLERANCE = 0.03
# Some stretches have one query, and some cross the edges of the kernels' blocks.
_TRIAL_QUERIES = (5, 1, 131, 3)
_TRIAL_KEYS = (5, 70, 140, 6)
_TRIAL_RESULTS = ("output", "log-sum-exp", "query gradient", "key gradient", "value gradient")


def backend_for(query: Tensor) -> AttentionBackend:
    """Return the fastest backend that works for these queries."""
    if query.is_cpu or query.is_meta:  # the latter is a plan's trace, which needs a fused kernel's memory
        return CpuFlash()
    if not query.is_cuda:
        return Blockwise()
    dim = query.shape[-1]
    fits_flash = query.dtype == torch.bfloat16 and dim % 8 == 0 and dim <= 256
    has_flash = fits_flash and torch.cuda.get_device_capability(query.device)[0] >= 8
    kinds = (CudaFlash, CudaEfficient) if has_flash else (CudaEfficient,)
    return first_that_works(kinds, query.device, query.dtype, dim)


@cache
def first_that_works(
    kinds: tuple[type[AttentionBackend], ...], device: torch.device, dtype: torch.dtype, dim: int
) -> AttentionBackend:
    """Return a backend of the first kind that agrees with plain torch, or the plain one. Warn if any kind fails."""
    problems: list[str] = []
    for kind in kinds:
        backend = kind()
        problem = _trial_problem(backend, device, dtype, dim)
        if problem is None:
            if problems:
                log.warning(f"Attention goes on with a slower kernel. The fastest failed a trial: {problems[0]}")
            return backend
        problems.append(problem)
    log.warning(f"Attention goes on in plain torch, which is much slower. Its kernel failed a trial: {problems[0]}")
    return Blockwise()


def _trial_problem(backend: AttentionBackend, device: torch.device, dtype: torch.dtype, dim: int) -> str | None:
    """Return why a backend cannot be used, or None if it gives what plain torch gives."""
    expected = _trial_results(Blockwise(), device, dtype, dim)
    try:
        found = _trial_results(backend, device, dtype, dim)
    except RuntimeError as error:
        if is_out_of_memory(error):
            raise
        return first_line(error)
    if first_mismatch(found, expected, _TOLERANCE):
        return "its result is not torch's"
    return None


def _trial_results(backend: AttentionBackend, device: torch.device, dtype: torch.dtype, dim: int) -> Results:
    """Run a backend forwards and backwards on fixed random inputs, with the mask and without."""
    generator = torch.Generator().manual_seed(0)

    def draw(lengths: tuple[int, ...], heads: int) -> Tensor:
        return torch.randn(1, sum(lengths), heads, dim, generator=generator).to(device, dtype).transpose(1, 2)

    gradient = draw(_TRIAL_QUERIES, heads=4)
    states = draw(_TRIAL_QUERIES, heads=4), draw(_TRIAL_KEYS, heads=2), draw(_TRIAL_KEYS, heads=2)
    results: dict[str, Tensor] = {}
    for causal in (True, False):
        sequences = Sequences(_TRIAL_QUERIES, _TRIAL_KEYS, causal)
        output, lse = backend.forward(*states, sequences, dim**-0.5)
        gradients = backend.backward(gradient, *states, output, lse, sequences, dim**-0.5)
        for name, result in zip(_TRIAL_RESULTS, (output, lse, *gradients), strict=True):
            results[f"{name} with {causal=}"] = result
    return results
