"""Compares the divergences that `torch.compile` fuses with float64."""

import pytest
import torch

from opsd.models.layers.head import Head
from opsd.objectives import DivergenceKernels
from tests.support.objectives import dense_divergence
from tests.support.oracle import dense_metrics
from tests.support.spans import loss_of

# Keys of `loss`, one set for each branch of the compiled functions.
DIVERGENCES = [
    {"beta": 0},
    {"beta": 0.5},
    {"beta": 0.3, "temperature": 1.5},
    {"beta": 1},
    {"clip": 0.05},
    {"top_k": 5, "top_k_tail": True},
]


def assert_loss_matches_float64(divergence, device, fusion, tokens=11, width=50, dtype=torch.float32, **settings):
    """Check the loss, its metrics and its gradients. `settings` are further keys of `loss`."""
    generator = torch.Generator().manual_seed(tokens)
    hidden, head, teacher_hidden, teacher_head = (
        torch.randn(rows, 8, generator=generator).to(device, dtype) for rows in (tokens, width, tokens, width)
    )
    weights = torch.rand(tokens, generator=generator)
    trained = [hidden.requires_grad_(), head.requires_grad_()]
    loss, stats = loss_of(
        hidden, Head(head), teacher_hidden, Head(teacher_head), weights, fusion=fusion, **divergence, **settings
    )

    logits = hidden.double() @ head.double().T
    teacher_logits = teacher_hidden.double() @ teacher_head.double().T
    expected_loss = dense_divergence(logits, teacher_logits, None, **divergence) @ weights.to(logits)
    assert loss.item() == pytest.approx(expected_loss.item(), rel=1e-4)
    expected_metrics = dense_metrics(logits, teacher_logits, 0.5, divergence.get("temperature", 1))
    for name, values in stats.metrics.items():
        torch.testing.assert_close(values, expected_metrics[name].double(), rtol=1e-4, atol=1e-4)
    tolerance = 1e-4 if dtype == torch.float32 else 1e-2
    gradients = torch.autograd.grad(loss, trained)
    for gradient, expected in zip(gradients, torch.autograd.grad(expected_loss, trained), strict=True):
        assert (gradient - expected).float().norm() <= tolerance * expected.float().norm()


def assert_compiled_matches_float64(divergence, device, **options):
    """Check chunks of 7 and 4 tokens, then of 7 and 1, and that the compiled functions gave the results."""
    fusion = DivergenceKernels()
    for tokens in (11, 8):
        assert_loss_matches_float64(divergence, device, fusion, tokens, compile=True, chunk_tokens=7, **options)
    assert fusion.is_in_use
