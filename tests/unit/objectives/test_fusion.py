"""The compiled divergences: one compilation for all lengths, a trial, and the way back to plain torch."""

import pytest
import torch

from opsd.config import LossSettings
from opsd.models.layers import compiling
from opsd.models.layers.head import Head
from opsd.objectives import DivergenceKernels, logits
from tests.support.checks.models.compiled_loss import (
    DIVERGENCES,
    assert_compiled_matches_float64,
    assert_loss_matches_float64,
)
from tests.support.compiling import count_compilations
from tests.support.objectives import dense_divergence
from tests.support.spans import loss_of

WARNING = "The loss goes on unfused"


def test_the_divergence_compiles_once_for_all_lengths_of_chunk_and_block(monkeypatch, device):
    """The logits are padded and taken in blocks, as on a GPU."""
    monkeypatch.setattr(logits, "_padding", lambda width, device: 6)
    monkeypatch.setattr(logits, "block_tokens", lambda chunk_size, width, device: 4)
    graphs = count_compilations(monkeypatch)
    fusion = DivergenceKernels()
    for tokens in range(5, 25):
        assert_loss_matches_float64({"beta": 0.5}, device, fusion, tokens, compile=True, chunk_tokens=9)
    assert len(graphs) == 1
    assert fusion.is_in_use


def test_a_variant_and_its_metrics_compile_once_each(monkeypatch, device):
    graphs = count_compilations(monkeypatch)
    assert_compiled_matches_float64({"top_k": 5, "clip": 0.05}, device)
    assert len(graphs) == 2


def test_the_weighted_gradient_is_rounded_once_into_a_bfloat16_buffer(monkeypatch):
    count_compilations(monkeypatch)
    torch.manual_seed(0)
    student = torch.randn(5, 50, dtype=torch.float64, requires_grad=True)
    teacher = torch.randn(5, 50)
    weights = torch.rand(5)
    gradient = torch.empty(5, 50, dtype=torch.bfloat16)
    fusion = DivergenceKernels()
    fusion.divergence(student.float(), teacher, 1, 2.0, LossSettings(compile=True), weights, gradient)
    assert fusion.is_in_use
    (expected,) = torch.autograd.grad(dense_divergence(student, teacher, None, 1, 2.0), student, weights.double())
    torch.testing.assert_close(gradient.double(), expected, rtol=2**-8, atol=1e-7)


def test_the_loss_goes_on_where_it_cannot_be_compiled(monkeypatch, caplog, device):
    count_compilations(monkeypatch, fails_after=0)
    fusion = DivergenceKernels()
    assert_loss_matches_float64({"beta": 0}, device, fusion, compile=True, chunk_tokens=4)
    assert caplog.text.count(WARNING) == 1
    assert not fusion.is_in_use


def test_a_kernel_that_writes_a_wrong_gradient_is_not_used(monkeypatch, caplog, device):
    def faulty_compiler(graph, _):
        def kernel(*inputs):
            results = graph(*inputs)
            matrices = [tensor for tensor in inputs if isinstance(tensor, torch.Tensor) and tensor.ndim == 2]
            matrices[-1].mul_(1.01)
            return results

        return kernel

    monkeypatch.setattr(compiling, "_inductor", faulty_compiler)
    assert_loss_matches_float64({"beta": 0}, device, DivergenceKernels(), compile=True, chunk_tokens=4)
    assert caplog.text.count(WARNING) == 1
    assert "the compiled gradient is not plain torch's" in caplog.text


@pytest.mark.gpu
@pytest.mark.parametrize("divergence", DIVERGENCES, ids=str)
def test_each_compiled_divergence_matches_float64_in_bfloat16(monkeypatch, divergence, device):
    if device.type == "cpu":  # traced in the same way, without half a minute in a C++ compiler
        count_compilations(monkeypatch)
    assert_compiled_matches_float64(divergence, device, dtype=torch.bfloat16, width=2051)


@pytest.mark.gpu
def test_chunks_of_several_blocks_at_a_real_width_match_float64(monkeypatch, device):
    """The blocks are short, so that the float64 reference fits beside other tests."""
    monkeypatch.setattr(logits, "block_tokens", lambda chunk_size, width, device: 32)
    width = 151_936
    if device.type == "cpu":
        count_compilations(monkeypatch)
        width = 64
    fusion = DivergenceKernels()
    assert_loss_matches_float64({}, device, fusion, 101, width, torch.bfloat16, compile=True, chunk_tokens=50)
    assert fusion.is_in_use


@pytest.mark.gpu
def test_a_teacher_that_is_the_student_gives_no_gradient_at_all(monkeypatch, device):
    if device.type == "cpu":
        count_compilations(monkeypatch)
    torch.manual_seed(0)
    hidden = torch.randn(16, 8, device=device, requires_grad=True)
    head = Head(torch.randn(2048, 8, device=device))
    fusion = DivergenceKernels()
    loss, _ = loss_of(hidden, head, hidden.detach(), head, torch.ones(16), fusion=fusion, compile=True)
    assert fusion.is_in_use
    assert loss.item() == 0
    assert not torch.autograd.grad(loss, hidden)[0].any()
