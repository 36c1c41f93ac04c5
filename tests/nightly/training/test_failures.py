"""Losses and gradients that are not finite, in the layouts that the short suite leaves out."""

import pytest

from tests.support.checks.training import failures


@pytest.mark.parametrize("stage", [0, 3])
def test_a_non_finite_loss_never_reaches_the_weights(tmp_path, base, stage):
    failures.check_a_non_finite_loss_is_refused(tmp_path, base, stage)


@pytest.mark.parametrize(
    ("stage", "dtype", "offload"),
    [
        (0, "bfloat16", False),
        (1, "float32", False),
        (1, "bfloat16", False),
        (2, "float32", False),
        (2, "float32", True),
        (2, "bfloat16", True),
        (3, "float32", False),
        (3, "bfloat16", False),
    ],
)
def test_nor_does_a_non_finite_gradient(tmp_path, base, stage, dtype, offload):
    failures.check_a_non_finite_gradient_is_refused(tmp_path, base, stage, dtype, offload)
