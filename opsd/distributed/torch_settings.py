"""The process-wide torch settings under which a run computes, and the restoration of the caller's settings."""

import os
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch

_ALLOCATOR_VARIABLES = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF")


def set_up_torch(device: torch.device, cleanup: ExitStack) -> None:
    """Configure torch for a run: exact float32, no cuDNN attention, and expandable segments in CUDA's allocator.

    Closing `cleanup` restores the settings that the process had before.
    """
    _keep_float32_exact(cleanup)

    # cuDNN's attention makes a new plan for every new sequence length, and packing and sampling seldom repeat one.
    cleanup.callback(torch.backends.cuda.enable_cudnn_sdp, torch.backends.cuda.cudnn_sdp_enabled())
    torch.backends.cuda.enable_cudnn_sdp(False)

    # `set_cpu_threads` changes the number of threads later, once the teachers' devices are known.
    cleanup.callback(torch.set_num_threads, torch.get_num_threads())

    if device.type == "cuda" and not _user_has_configured_allocator():
        _use_expandable_segments(cleanup)


def _keep_float32_exact(cleanup: ExitStack) -> None:
    """Stop float32 matrix products and convolutions from rounding their inputs to TF32 or bfloat16, until `cleanup`.

    cuDNN's convolutions round by default, and products do once a caller has asked for it. torch has a switch for each
    operation, and two older switches that raise if they are read while they disagree with those. So both kinds are set.
    """
    backends: Any = torch.backends
    operations = [
        backends.cuda.matmul,
        backends.cudnn.conv,
        backends.cudnn.rnn,
        backends.mkldnn.matmul,
        backends.mkldnn.conv,
        backends.mkldnn.rnn,
    ]
    # Registered first so that it runs last, since restoring the older switches overwrites these.
    original_precisions = [operation.fp32_precision for operation in operations]
    cleanup.callback(_restore_precisions, operations, original_precisions)

    cudnn_allowed_tf32 = backends.cudnn.conv.fp32_precision == "tf32"
    cleanup.callback(setattr, backends.cudnn, "allow_tf32", cudnn_allowed_tf32)
    backends.cudnn.allow_tf32 = False

    for operation in operations:
        operation.fp32_precision = "ieee"

    # Only at this point is the older switch for matrix products sure to be readable.
    cleanup.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
    torch.set_float32_matmul_precision("highest")


def _restore_precisions(operations: Sequence[Any], precisions: Sequence[str]) -> None:
    """Restore the `fp32_precision` of each of torch's operations.

    "none" is tried first, so that an operation which inherited its backend's precision goes on inheriting it.
    """
    for operation, precision in zip(operations, precisions, strict=True):
        operation.fp32_precision = "none"
        if operation.fp32_precision != precision:
            operation.fp32_precision = precision


def _user_has_configured_allocator() -> bool:
    """Return whether the user has configured CUDA's allocator, in an environment variable or in their program."""
    if any(os.environ.get(name) for name in _ALLOCATOR_VARIABLES):
        return True
    if torch.cuda.get_allocator_backend() != "native":
        return True
    # In torch 2.11 only a memory snapshot shows the allocator's settings.
    return bool(torch.cuda.memory._snapshot()["allocator_settings"]["PYTORCH_CUDA_ALLOC_CONF"])


def _use_expandable_segments(cleanup: ExitStack) -> None:
    """Turn on expandable segments until `cleanup`, so that CUDA's allocator can release the free part of a block.

    The KV cache is one block, which is freed after each rollout. If Adam's moments land inside it, a fixed block can
    neither be released nor fit the next KV cache, so step 2 would run out of memory where step 1 fitted.

    An environment variable would come too late if CUDA has already started, and child processes would inherit it.
    """
    cleanup.callback(_restore_fixed_segments)
    torch._C._accelerator_setAllocatorSettings("expandable_segments:True")
    torch.cuda.empty_cache()  # the run would otherwise reuse the fixed blocks that the caller has freed


def _restore_fixed_segments() -> None:
    """Turn the expandable segments of CUDA's allocator off again, and release those that the run has cached."""
    torch._C._accelerator_setAllocatorSettings("expandable_segments:False")
    # torch remembers the last settings as text, which a later run would mistake for the user's.
    torch._C._accelerator_setAllocatorSettings("")
    torch.cuda.empty_cache()  # the allocator cannot reuse the run's segments
