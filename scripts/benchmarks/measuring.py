"""Instruments: a clock, peak memory, counted FLOPs, and the machine's rates."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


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


@cache
def matmul_rate(dtype: torch.dtype) -> float:
    """Return the FLOPs a second of the best of a few large products, by torch's default routine and by opsd's."""
    from opsd.models import times_transposed

    side = 8192
    if DEVICE.type == "cpu":
        side = 512 * dtype.itemsize  # few CPUs have instructions for bfloat16
    matrix = torch.randn(side, side, dtype=dtype, device=DEVICE)
    seconds = []
    for multiply in [torch.mm, times_transposed] * 10:
        start = now()
        multiply(matrix, matrix)  # type: ignore[operator]
        seconds.append(now() - start)
        if len(seconds) > 1 and sum(seconds) > 3:
            break
    return 2 * side**3 / min(seconds)


def read_rate() -> float:
    """Return the bytes a second of the best of a few sums over more memory than any cache holds."""
    numbers = torch.ones(2**27, device=DEVICE)
    seconds = []
    for _ in range(5):
        start = now()
        numbers.sum()
        seconds.append(now() - start)
    return numbers.nbytes / min(seconds)


class FlopCount(TorchDispatchMode):
    """Of the matrix products and the attention that really run. torch's own counter misses the CPU's kernels."""

    def __init__(self) -> None:
        super().__init__()
        self.total = 0.0

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        name = function.overloadpacket.__name__
        parameters = [parameter.name for parameter in function._schema.arguments]
        named = dict(zip(parameters, args, strict=False)) | (kwargs or {})
        if name in ("mm", "bmm", "_linear_pointwise", "addmm", "addmm_"):
            self.total += 2 * result.numel() * args[name.startswith("add")].shape[-1]
        elif name in ("embedding_bag", "_embedding_bag_forward_only"):  # the first is its name in inference mode
            self.total += 2 * args[1].numel() * args[0].shape[1]
        elif name.startswith("_scaled_dot_product"):
            products = 5 if name.endswith("backward") else 2
            share = 0.5 if named.get("is_causal") else 1
            self.total += 2 * products * share * named["query"].numel() * named["key"].shape[-2]
        return result
