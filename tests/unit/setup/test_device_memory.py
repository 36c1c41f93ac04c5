"""What a job takes a GPU to have, from what CUDA reports."""

from types import SimpleNamespace

import pytest
import torch

from opsd.setup import device_memory
from opsd.setup.device_memory import DeviceMemory, gpu_memory, memory_to_plan_for

GB = 1e9
TOTAL = 85.03 * GB
CONTEXT = 0.55 * GB


@pytest.mark.parametrize(
    ("others", "tensors", "cached", "fraction", "expected"),
    [
        (0, 0, 0, 1, (85, 85)),
        (0.4, 0.04, 0, 1, (85, 85)),
        (0, 0, 30, 1, (85, 85)),
        (40, 0, 0, 1, (85, 45)),
        (0, 10, 5, 1, (85, 75)),
        (0, 0, 0, 0.25, (22, 22)),
        (40, 0, 0, 0.25, (22, 22)),
        (70, 0, 0, 0.25, (22, 15)),
        (0, 10, 0, 0.25, (22, 12)),
    ],
    ids=[
        "alone",
        "beside a display",
        "after the caller has freed tensors",
        "beside a server",
        "beside the caller's tensors",
        "limited",
        "limited to less than a server leaves",
        "limited to more than a server leaves",
        "limited, with the caller's tensors",
    ],
)
def test_a_gpus_memory(monkeypatch, others, tensors, cached, fraction, expected):
    free = TOTAL - CONTEXT - (others + tensors + cached) * GB
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (free, TOTAL))
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda _: tensors * GB)
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda _: (tensors + cached) * GB)
    monkeypatch.setattr(torch.cuda, "get_per_process_memory_fraction", lambda _: fraction)
    assert gpu_memory(torch.device("cuda", 0)) == tuple(size * GB for size in expected)


@pytest.mark.parametrize(
    ("earlier", "expected"),
    [(None, (80, 60)), ((80, 40), (80, 40)), ((80, 80), (80, 60)), ((40, 40), (80, 60))],
    ids=["a new run", "more is free than before", "less is free than before", "other devices"],
)
def test_ranks_plan_for_the_least_that_any_has_or_for_the_last_jobs(monkeypatch, earlier, expected):
    monkeypatch.setattr(device_memory, "device_memory", lambda _: DeviceMemory(80, 80))
    world = SimpleNamespace(all_gather=lambda memory: [memory, DeviceMemory(85, 60)])
    assert memory_to_plan_for(world, earlier) == expected
