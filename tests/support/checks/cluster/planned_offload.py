"""Compares the plan's formulas for an offloaded optimizer with what DeepSpeed allocates.

On CPU ranks, device and host share one memory. But DeepSpeed keeps its host tensors between steps, so whatever a
later step's passes add to them is what a GPU would have to hold.
"""

import json
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from opsd.config import TrainSettings
from opsd.distributed import MAX_BUCKET_ELEMENTS, build_engine, join_world
from opsd.planning.states import student_state
from tests.support.peaks import MallocPeak
from tests.support.ranks import run_ranks

WIDTH = 512
LAYERS = 64
# ZeRO-3 would prefetch the whole of so small a model, and hold it twice while it arrives.
NO_PREFETCH = {"zero_optimization.stage3_prefetch_bucket_size": 0}


class Stack(nn.Module):
    """It has many weights and next to no activations."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(LAYERS)))

    def forward(self, *, row):
        return self.layers(row).sum(), None


def accumulate(engine, row):
    for last in (False, False, True):
        engine.accumulate(last, row=row)


def measure(folder, settings, dtype):
    MAX_BUCKET_ELEMENTS["cpu"] = WIDTH * WIDTH
    world = join_world()
    row = torch.ones(1, WIDTH, dtype=dtype)
    since_start = MallocPeak()
    engine = build_engine(Stack().to(dtype), settings, world, NO_PREFETCH)
    accumulate(engine, row)
    engine.step(1e-3)
    world.barrier()  # gloo's threads let go of the buffers in which they gathered the new weights
    kept = since_start.in_use()
    with MallocPeak() as in_step:
        accumulate(engine, row)

    profile = SimpleNamespace(
        itemsize=dtype.itemsize,
        trained=SimpleNamespace(total=LAYERS * WIDTH * WIDTH),
        trained_sizes=[WIDTH * WIDTH],
        frozen=SimpleNamespace(total=0),
        frozen_tower=0,
        head=0,
    )
    plan = student_state(profile, SimpleNamespace(train=settings), world.size, world.device, is_zero=True)
    figures = {
        "planned": [plan.weights + plan.buffers + plan.on_host, plan.summed + plan.in_backward + plan.gathered],
        "measured": [kept, in_step.bytes],
    }
    (folder / f"{world.rank}.json").write_text(json.dumps(figures))


def assert_offload_is_as_planned(folder, stage, dtype):
    settings = TrainSettings(zero_stage=stage, offload_optimizer=True)
    run_ranks(folder, None, 2, prepare=partial(measure, folder, settings, getattr(torch, dtype))).succeeded()
    figures = json.loads((folder / "0.json").read_text())
    print(figures)
    float32_partition = 4 * LAYERS * WIDTH * WIDTH / 2
    assert figures["planned"] == pytest.approx(figures["measured"], abs=float32_partition / 4)
