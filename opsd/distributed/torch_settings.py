"""The process-wide settings of torch under which a run computes, and their return to what the caller had."""

import os
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch

_ALLOCATOR_VARIABLES = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF")


def set_up_torch(device: torch.device, cleanup: ExitStack) -> None:
    """Apply a run's settings to this process. Closing `cleanup` restores those that it had."""
    _keep_float32_exact(cleanup)

    # cuDNN's attention plans anew for every new length, and packing and sampling seldom repeat one.
    cleanup.callback(torch.backends.cuda.enable_cudnn_sdp, torch.backends.cuda.cudnn_sdp_enabled())
    torch.backends.cuda.enable_cudnn_sdp(False)

    # `set_cpu_threads` changes them later, once the teachers' devices are known.
    cleanup.callback(torch.set_num_threads, torch.get_num_threads())

    if device.type == "cuda" and not _user_has_set_up_allocator():
        _use_expandable_segments(cleanup)


def _keep_float32_exact(cleanup: ExitStack) -> None:
    """Stop float32 products and convolutions from rounding their inputs to TF32 or bfloat16.

    cuDNN's convolutions do that by default, and products do once a caller has asked for it. torch has a switch for
    each operation, and two older ones that it refuses to read while they disagree with those. So both kinds are set.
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
    # Registered first, so that it runs last: the older switches overwrite these.
    cleanup.callback(_restore_precisions, operations, [operation.fp32_precision for operation in operations])

    cleanup.callback(setattr, backends.cudnn, "allow_tf32", backends.cudnn.conv.fp32_precision == "tf32")
    backends.cudnn.allow_tf32 = False

    for operation in operations:
        operation.fp32_precision = "ieee"

    # Only now is this switch sure to be readable.
    cleanup.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
    torch.set_float32_matmul_precision("highest")


def _restore_precisions(operations: Sequence[Any], precisions: Sequence[str]) -> None:
    """Give each operation its precision. Where that is its backend's, it goes on following the backend."""
    for operation, precision in zip(operations, precisions, strict=True):
        operation.fp32_precision = "none"
        if operation.fp32_precision != precision:
            operation.fp32_precision = precision


def _user_has_set_up_allocator() -> bool:
    """Return whether CUDA's allocator has settings of the user's, from the environment or from their program."""
    if any(os.environ.get(name) for name in _ALLOCATOR_VARIABLES):
        return True
    if torch.cuda.get_allocator_backend() != "native":
        return True
    # In torch 2.11 only a snapshot tells the settings.
    return bool(torch.cuda.memory._snapshot()["allocator_settings"]["PYTORCH_CUDA_ALLOC_CONF"])


def _use_expandable_segments(cleanup: ExitStack) -> None:
    """Let CUDA's allocator give back the free part of a block.

    The KV pool is one block, which is freed after each rollout. If Adam's moments land inside it, a fixed block can
    neither be given back nor hold the next pool, so step 2 would run out of memory where step 1 fitted.

    An environment variable would come too late where CUDA has started, and child processes would inherit it.
    """
    cleanup.callback(_restore_fixed_segments)
    torch._C._accelerator_setAllocatorSettings("expandable_segments:True")
    torch.cuda.empty_cache()  # the run would otherwise reuse the fixed blocks that the caller has freed


def _restore_fixed_segments() -> None:
    torch._C._accelerator_setAllocatorSettings("expandable_segments:False")
    # torch remembers the last settings as text, which a later run would take for the user's.
    torch._C._accelerator_setAllocatorSettings("")
    torch.cuda.empty_cache()  # the allocator no longer draws on the run's segments
