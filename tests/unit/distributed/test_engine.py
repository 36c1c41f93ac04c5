import os

import psutil
import pytest
import torch

from opsd.config.training import TrainSettings
from opsd.distributed.ddp import DdpEngine
from opsd.distributed.optimizer import learning_rate_at
from opsd.distributed.world import Topology, World, cpu_threads, single_process_world


@pytest.mark.parametrize(
    ("schedule", "warmup", "expected"),
    [
        ("constant", 0, [1, 1, 1, 1, 1, 1]),
        ("linear", 2, [0.5, 1, 1, 0.75, 0.5, 0.25]),
        ("cosine", 3, [1 / 3, 2 / 3, 1, 1, 0.75, 0.25]),
        ("linear", 6, [1 / 6, 2 / 6, 3 / 6, 4 / 6, 5 / 6, 1]),
    ],
)
def test_learning_rates(schedule, warmup, expected):
    settings = TrainSettings(learning_rate=2, lr_schedule=schedule, warmup_steps=warmup)
    assert [learning_rate_at(step, 6, settings) / 2 for step in range(1, 7)] == pytest.approx(expected)


class Slopes(torch.nn.Module):
    """A matrix and a bias of one element each, whose gradients are 3 and 4."""

    def __init__(self):
        super().__init__()
        self.matrix = torch.nn.Parameter(torch.ones(1, 1))
        self.bias = torch.nn.Parameter(torch.ones(1))

    def forward(self):
        return 3 * self.matrix.sum() + 4 * self.bias.sum(), None


def test_an_update_clips_the_gradient_and_decays_matrices_only():
    student = Slopes()
    settings = TrainSettings(max_grad_norm=1, weight_decay=0.5, adam_epsilon=1)
    engine = DdpEngine(student, settings, single_process_world())
    engine.accumulate(last=True)
    assert engine.step(learning_rate=0.1) == pytest.approx(5)
    # Adam's first step is the clipped gradient g over |g| + epsilon.
    assert student.matrix.item() == pytest.approx(1 - 0.1 * 0.5 - 0.1 * 0.6 / 1.6)
    assert student.bias.item() == pytest.approx(1 - 0.1 * 0.8 / 1.8)


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        ({"ACCELERATE_MIXED_PRECISION": "no", "OMP_NUM_THREADS": "1"}, 4),
        ({"TORCHELASTIC_RUN_ID": "x", "OMP_NUM_THREADS": "1"}, 4),
        ({"TORCHELASTIC_RUN_ID": "x", "OMP_NUM_THREADS": "3"}, "torch's own"),
        ({"OMP_NUM_THREADS": "1"}, "torch's own"),
    ],
)
def test_cpu_ranks_share_the_cores_that_a_launcher_would_leave_idle(monkeypatch, environment, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(8), raising=False)
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: 32)
    monkeypatch.setattr(torch, "get_num_threads", lambda: "torch's own")
    assert cpu_threads(World(0, 2, 0, Topology(0, (torch.device("cpu"),) * 2), None), environment) == expected
