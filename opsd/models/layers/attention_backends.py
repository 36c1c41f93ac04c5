"""Choosing the attention kernel for a device. A GPU kernel is tested against plain torch before it is used."""

import logging
from functools import cache

import torch
from torch import Tensor

from opsd.errors import first_line, is_out_of_memory
from opsd.models.layers.attention_kernels import AttentionBackend, Blockwise, CpuFlash, Sequences
from opsd.models.layers.compiling import Results, first_mismatch
from opsd.models.layers.cuda_attention import CudaEfficient, CudaFlash

log = logging.getLogger(__name__)

# The relative error that a kernel's result may have. A mask that is off by one key causes a larger one.
_TOLERANCE = 0.03
# The lengths of the trial's spans. One has a single query, and one crosses the boundaries of the kernels' blocks.
_TRIAL_QUERIES = (5, 1, 131, 3)
_TRIAL_KEYS = (5, 70, 140, 6)
_TRIAL_RESULTS = ("output", "log-sum-exp", "query gradient", "key gradient", "value gradient")


def backend_for(query: Tensor) -> AttentionBackend:
    """Return the fastest working attention backend for the device, dtype and head dimension of `query`."""
    # Meta tensors come from the planner's trace, which must see the memory use of a fused kernel.
    if query.is_cpu or query.is_meta:
        return CpuFlash()
    if not query.is_cuda:
        return Blockwise()

    head_dim = query.shape[-1]
    suits_flash = query.dtype == torch.bfloat16 and head_dim % 8 == 0 and head_dim <= 256
    can_use_flash = suits_flash and torch.cuda.get_device_capability(query.device)[0] >= 8  # Ampere or later
    candidates = (CudaFlash, CudaEfficient) if can_use_flash else (CudaEfficient,)
    return first_that_works(candidates, query.device, query.dtype, head_dim)


@cache
def first_that_works(
    candidates: tuple[type[AttentionBackend], ...], device: torch.device, dtype: torch.dtype, head_dim: int
) -> AttentionBackend:
    """Return the first of the `candidates` that agrees with plain torch in a trial, or else the plain torch backend.

    A warning is logged if any of them fails. The result is cached, so each trial runs once.
    """
    problems: list[str] = []
    for backend_class in candidates:
        backend = backend_class()
        problem = _trial_problem(backend, device, dtype, head_dim)
        if problem is None:
            if problems:
                log.warning(f"Attention goes on with a slower kernel. The fastest failed a trial: {problems[0]}")
            return backend
        problems.append(problem)
    log.warning(f"Attention goes on in plain torch, which is much slower. Its kernel failed a trial: {problems[0]}")
    return Blockwise()


def _trial_problem(backend: AttentionBackend, device: torch.device, dtype: torch.dtype, head_dim: int) -> str | None:
    """Compare a backend with plain torch on random inputs, and return what went wrong, or `None` if they agree."""
    expected = _trial_results(Blockwise(), device, dtype, head_dim)
    try:
        actual = _trial_results(backend, device, dtype, head_dim)
    except RuntimeError as error:
        if is_out_of_memory(error):
            raise
        return first_line(error)
    if first_mismatch(actual, expected, _TOLERANCE):
        return "its result is not torch's"
    return None


def _trial_results(backend: AttentionBackend, device: torch.device, dtype: torch.dtype, head_dim: int) -> Results:
    """Run a backend forward and backward on fixed random inputs, causally and not, and return all results by name."""
    generator = torch.Generator().manual_seed(0)

    def random_states(lengths: tuple[int, ...], heads: int) -> Tensor:
        states = torch.randn(1, sum(lengths), heads, head_dim, generator=generator)
        return states.to(device, dtype).transpose(1, 2)  # [1, heads, tokens, dim], laid out as in a layer

    grad_output = random_states(_TRIAL_QUERIES, heads=4)
    query = random_states(_TRIAL_QUERIES, heads=4)
    key = random_states(_TRIAL_KEYS, heads=2)
    value = random_states(_TRIAL_KEYS, heads=2)
    scale = head_dim**-0.5

    results: dict[str, Tensor] = {}
    for causal in (True, False):
        sequences = Sequences(_TRIAL_QUERIES, _TRIAL_KEYS, causal)
        output, lse = backend.forward(query, key, value, sequences, scale)
        gradients = backend.backward(grad_output, query, key, value, output, lse, sequences, scale)
        for name, result in zip(_TRIAL_RESULTS, (output, lse, *gradients), strict=True):
            results[f"{name} with {causal=}"] = result
    return results
