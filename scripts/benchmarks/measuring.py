"""Instruments: a process of its own for each measurement, peak memory, counted FLOPs and the machine's matmul rate."""

import multiprocessing
import os
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from opsd.models.layers.cpu_matmul import times_transposed

T = TypeVar("T")
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def apart(task: Callable[..., T], *arguments: Any) -> T:
    """In a new process, which inherits no memory and prints only errors."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _silence) as pool:
        return pool.submit(task, *arguments).result()


def _silence() -> None:
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    os.environ.update(HF_HUB_DISABLE_PROGRESS_BARS="1", TRANSFORMERS_VERBOSITY="error")
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()


def now() -> float:
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def resident_gb(field: str = "VmRSS") -> float:
    line = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith(field))
    return int(line.split()[1]) * 1024 / 1e9


def peak_gb() -> float:
    """Allocated on a GPU, and resident on a CPU."""
    return torch.cuda.max_memory_allocated() / 1e9 if DEVICE.type == "cuda" else resident_gb("VmHWM")


@contextmanager
def added_memory() -> Iterator[Callable[[], float]]:
    """Gives what reads the block's peak above its start, in GB."""
    if DEVICE.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
    else:
        Path("/proc/self/clear_refs").write_text("5")  # restarts this process's own high-water mark
    start = peak_gb()
    yield lambda: peak_gb() - start


def matmul_rate(dtype: torch.dtype) -> float:
    """FLOPs a second: the best of a few large products, by torch's default routine and by ours."""
    side = 8192 if DEVICE.type == "cuda" else 2048
    matrix, seconds = torch.randn(side, side, dtype=dtype, device=DEVICE), []
    for multiply in [torch.mm, times_transposed] * 10:
        start = now()
        multiply(matrix, matrix)  # type: ignore[operator]
        seconds.append(now() - start)
        if len(seconds) > 1 and sum(seconds) > 10:  # bfloat16, on a CPU without instructions for it
            break
    return 2 * side**3 / min(seconds)


class FlopCount(TorchDispatchMode):
    """Of the matrix products and the attention that really run. torch's own counter misses the CPU's kernels."""

    def __init__(self) -> None:
        super().__init__()
        self.total = 0.0

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = function(*args, **kwargs or {}), function.overloadpacket.__name__
        named = dict(zip((each.name for each in function._schema.arguments), args, strict=False)) | (kwargs or {})
        if name in ("mm", "bmm", "_linear_pointwise", "addmm", "addmm_"):
            self.total += 2 * result.numel() * args[name.startswith("add")].shape[-1]
        elif name == "_embedding_bag_forward_only":
            self.total += 2 * args[1].numel() * args[0].shape[1]
        elif name.startswith("_scaled_dot_product"):
            products = 5 if name.endswith("backward") else 2
            share = 0.5 if named.get("is_causal") else 1
            self.total += 2 * products * share * named["query"].numel() * named["key"].shape[-2]
        return result
