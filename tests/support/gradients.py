"""Reads back the gradient that reached the weights, from the change that one step made to them.

AdamW's first step is -rate * g / (|g| + epsilon). With a large epsilon that is nearly linear, and can be inverted.
"""

import pytest
import torch

from tests.support.oracle import load_plain

RATE, EPSILON = 1e7, 1e4
REVEALING_STEP = {
    "train.steps": 1,
    "train.learning_rate": RATE,
    "train.adam_epsilon": EPSILON,
    "train.max_grad_norm": 0,
}


def gradient_from(change):
    return -change * EPSILON / (RATE - change.abs())


def applied_gradients(start, final):
    before = dict(load_plain(start).named_parameters())
    return {name: gradient_from(after - before[name]).detach() for name, after in load_plain(final).named_parameters()}


def assert_step_matches(result, start, oracle, frozen=("vision_tower", "vision_model"), tolerance=1e-4):
    metrics, gradients = oracle
    (logged,) = result.steps
    assert {name: logged[name] for name in metrics} == pytest.approx(metrics, rel=tolerance)
    expected = {name: gradient * all(part not in name for part in frozen) for name, gradient in gradients.items()}
    assert_gradients_match(applied_gradients(start, result.folder / "final"), expected, tolerance)
    norm = torch.cat([gradient.flatten() for gradient in expected.values()]).norm().item()
    assert logged["grad_norm"] == pytest.approx(norm, rel=tolerance)


def assert_gradients_match(found, expected, tolerance=1e-4):
    """Each tensor is held to its own scale, so that a small one cannot hide behind a large one."""
    assert found.keys() == expected.keys()
    largest = max(gradient.abs().max() for gradient in expected.values())
    assert largest > 0
    for name, gradient in expected.items():
        scale = max(gradient.abs().max(), 1e-3 * largest)  # some gradients are zero but for rounding
        assert (found[name] - gradient).abs().max() <= tolerance * scale, name


def relative_errors(found, expected):
    """The error's norm over the gradient's: of all weights together, and of the worst tensor."""
    errors = torch.stack([(found[name] - gradient).norm() for name, gradient in expected.items()])
    norms = torch.stack([gradient.norm() for gradient in expected.values()])
    scales = norms.clamp(min=1e-2 * norms.max())  # some gradients are zero but for rounding
    return (errors.norm() / norms.norm()).item(), (errors / scales).max().item()
