"""Checks that a loss or a gradient that is not finite never reaches the weights, on two ranks."""

import os

import torch

from tests.support.checks.training.runs import write_text_task
from tests.support.files import broken_copy
from tests.support.ranks import train


def _forbid_optimizer_steps():
    def step(*_, **__):
        raise AssertionError("the optimizer was reached")

    torch.optim.AdamW.step = step


def _poison_one_ranks_gradient():
    from opsd.objectives.chunked_loss import _PrecomputedGradients

    _forbid_optimizer_steps()
    backward = _PrecomputedGradients.backward
    if os.environ["RANK"] == "1":
        _PrecomputedGradients.backward = staticmethod(lambda ctx, loss: backward(ctx, loss * torch.inf))


def check_a_non_finite_loss_is_refused(folder, base, stage):
    settings = {"teacher.model": broken_copy(base["teacher.model"], folder / "broken"), "train.zero_stage": stage}
    result = train(folder, base | settings, 2, prepare=_forbid_optimizer_steps)
    result.refused("loss of step 1 is not finite", "r3")
    assert not result.steps
    assert not (result.folder / "final").exists()


def check_a_non_finite_gradient_is_refused(folder, base, stage, dtype, offload=False):
    settings = base | write_text_task(folder / "task")
    settings |= {"train.zero_stage": stage, "train.offload_optimizer": offload, "student.dtype": dtype}
    train(folder, settings, 2, prepare=_poison_one_ranks_gradient).refused("gradient of step 1 is not finite")
