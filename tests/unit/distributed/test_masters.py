"""Gradients add up in float32, and masters are rounded back, with operations that do not grow with small weights."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from opsd.distributed import masters
from opsd.distributed.masters import MasterPair, copy_masters_to_weights, move_gradients_to_masters


class KernelCount(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.count += not function.is_view
        return function(*args, **(kwargs or {}))


def pairs_of(weights):
    return [MasterPair(weight, weight.detach().float()) for weight in weights]


@pytest.mark.parametrize("device", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)], indirect=True)
def test_sums_of_small_large_and_absent_gradients_match_float64(monkeypatch, device):
    monkeypatch.setattr(masters, "_SMALL_WEIGHT_ELEMENTS", 30)
    monkeypatch.setattr(masters, "_BUCKET_ELEMENTS", 20)
    torch.manual_seed(0)
    weights = [torch.zeros(shape, dtype=torch.bfloat16, device=device) for shape in (3, (5, 5), (6, 7), (2, 3), 1, 7)]
    weights += [weights[3].clone().T, torch.zeros(4, device=device)]
    pairs = pairs_of(weights)
    sums = [torch.zeros_like(weight, dtype=torch.float64) for weight in weights]
    for micro_batch in range(4):
        for number, weight in enumerate(weights):
            if (number + micro_batch) % 3:
                weight.grad = torch.randn_like(weight)
                sums[number] += weight.grad
        move_gradients_to_masters(pairs)

    for (weight, master), expected in zip(pairs, sums, strict=True):
        assert master.grad.stride() == master.stride()
        torch.testing.assert_close(master.grad, expected.float())
        master.copy_(master.grad)
        assert weight.grad is None
    copy_masters_to_weights(pairs)
    assert all(torch.equal(weight, master.to(weight.dtype)) for weight, master in pairs)


def test_many_small_weights_take_no_more_operations_than_a_few():
    def operations(weights):
        pairs = pairs_of([torch.zeros(4, 4, dtype=torch.bfloat16) for _ in range(weights)])
        counter = KernelCount()
        for _ in range(2):
            for weight, _ in pairs:
                weight.grad = torch.ones_like(weight)
            with counter:
                move_gradients_to_masters(pairs)
        with counter:
            copy_masters_to_weights(pairs)
        return counter.count

    assert operations(100) == operations(2)
