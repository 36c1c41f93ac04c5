"""The most that a device can compute and read in a second."""

from dataclasses import dataclass

import torch

from scripts.benchmarks.measuring import DEVICE, matmul_rate, read_rate

# NVIDIA's figures, by the name that CUDA gives: dense bfloat16 TFLOPS, and GB a second.
_PUBLISHED = {
    "NVIDIA A100-SXM4-40GB": (312, 1555),
    "NVIDIA A100-PCIE-40GB": (312, 1555),
    "NVIDIA A100-SXM4-80GB": (312, 2039),
    "NVIDIA A100 80GB PCIe": (312, 1935),
    "NVIDIA H100 80GB HBM3": (989, 3350),
    "NVIDIA H100 PCIe": (756, 2000),
    "NVIDIA H100 NVL": (835, 3900),
    "NVIDIA H200": (989, 4800),
    "NVIDIA H200 NVL": (835, 4800),
    "NVIDIA B200": (2250, 8000),
    "NVIDIA L40S": (362, 864),
    "NVIDIA L4": (121, 300),
}


@dataclass(frozen=True)
class Peaks:
    flops: float
    bytes_read: float
    source: str  # "published" or "measured"


def published_peaks(device_name: str, dtype: torch.dtype) -> Peaks | None:
    """Look a GPU up by its whole name, so that a MIG slice of it is not taken for all of it."""
    if device_name not in _PUBLISHED or dtype not in (torch.bfloat16, torch.float16):
        return None
    teraflops, gigabytes = _PUBLISHED[device_name]
    return Peaks(teraflops * 1e12, gigabytes * 1e9, "published")


def device_peaks(dtype: torch.dtype) -> Peaks:
    name = torch.cuda.get_device_name() if DEVICE.type == "cuda" else "CPU"
    return published_peaks(name, dtype) or Peaks(matmul_rate(dtype), read_rate(), "measured")
