"""The profile's arithmetic, and its reading of a GPU's trace, which is fed made-up records."""

from collections import Counter
from types import SimpleNamespace

import pytest
import torch
from torch.autograd import DeviceType

from scripts.benchmarks.profiling.costs import Lengths, Shapes, decoding_bytes
from scripts.benchmarks.profiling.events import Activity, Event, activity_by_phase, read_records
from scripts.benchmarks.profiling.peaks import published_peaks
from scripts.benchmarks.profiling.study import comparison


def record(name, start, end, device=DeviceType.CUDA, annotation=False):
    return SimpleNamespace(
        name=lambda: name,
        start_ns=lambda: start,
        end_ns=lambda: end,
        device_type=lambda: device,
        is_user_annotation=lambda: annotation,
    )


def test_a_gpus_busy_time_is_the_union_of_its_kernels_in_each_phase():
    records = [
        record("phase: student", 100, 200, DeviceType.CPU, annotation=True),
        record("phase: teacher", 170, 190, DeviceType.CPU, annotation=True),  # a late pass, within the student's
        record("phase: student", 300, 400, DeviceType.CPU, annotation=True),
        record("phase: student", 110, 165, annotation=True),  # its echo on the GPU's timeline
        record("Optimizer.step", 310, 390, annotation=True),
        record("aten::mm", 101, 109, DeviceType.CPU),
        record("cudaLaunchKernel", 102, 108, DeviceType.CPU),
        record("gemm", 110, 140),
        record("Memcpy HtoD", 115, 120),  # on another stream
        record("norm", 130, 150),
        record("gemm", 175, 185),
        record("gemm", 310, 320),
        record("prefill", 210, 290),
    ]
    activities = activity_by_phase(*read_records(records, on_gpu=True))
    assert activities["student"] == Activity(
        counts=Counter({"gemm": 2, "Memcpy HtoD": 1, "norm": 1}),
        nanoseconds=Counter({"gemm": 40, "Memcpy HtoD": 5, "norm": 20}),
        busy_seconds=pytest.approx(50e-9),
        traced_seconds=pytest.approx(200e-9),
    )
    assert activities["teacher"].counts == {"gemm": 1}


def test_a_cpus_operations_are_counted_without_those_that_they_call():
    names_and_times = [("aten::linear", 0, 9), ("aten::t", 0, 1), ("aten::mm", 2, 9), ("aten::add", 9, 10)]
    records = [record(*event, DeviceType.CPU) for event in [("MmBackward0", 0, 20), *names_and_times]]
    assert read_records(records, on_gpu=False)[1] == [Event("aten::linear", 0, 9), Event("aten::add", 9, 10)]


def test_decoding_reads_the_weights_once_a_step_and_a_prompt_once_for_its_samples():
    shapes = Shapes(1000, 300, 200, attention_layers=3, query_width=8, key_width=4, bytes_per_number=2)
    groups = [Lengths(10, [4, 2]), Lengths(7, [3, 1])]
    expected = 0
    for step in range(1, 4):
        tokens = 0
        for prompt, samples in groups:
            running = sum(length > step for length in samples)
            tokens += prompt * bool(running) + running * step
        expected += 2 * (1000 + 200 + tokens * 3 * 2 * 4)
    assert decoding_bytes(shapes, groups) == expected


def test_published_peaks_are_only_for_a_whole_gpu_in_16_bits():
    assert published_peaks("NVIDIA H100 80GB HBM3", torch.bfloat16).flops == 989e12
    assert published_peaks("NVIDIA H100 80GB HBM3", torch.float32) is None
    assert published_peaks("NVIDIA H100 80GB HBM3 MIG 1g.10gb", torch.bfloat16) is None


def measured(seconds, fits=True, **kernels):
    activity = Activity(Counter(kernels), Counter(), 0, 0)
    return SimpleNamespace(seconds={"student": seconds}, activities={"student": activity}, fits=fits)


def test_a_switch_gets_a_ratio_only_if_it_changed_what_ran():
    usual = measured(1.0, gemm=2)
    assert "takes 1.50 times as long (5 " in comparison(usual, measured(1.5, gemm=2, norm=3))
    assert comparison(usual, measured(1.1, gemm=2)).startswith("had no effect on student")
    assert comparison(usual, measured(0, fits=False)) == "ran out of memory."
    assert "not traced" in comparison(measured(1.0), measured(1.5))
