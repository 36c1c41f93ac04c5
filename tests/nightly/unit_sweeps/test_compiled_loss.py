"""Each branch of the compiled divergence, over chunks of several lengths."""

import pytest

from tests.support.checks.models.compiled_loss import DIVERGENCES, assert_compiled_matches_float64
from tests.support.compiling import count_compilations


@pytest.mark.parametrize("divergence", DIVERGENCES, ids=str)
def test_the_traced_divergence_matches_float64(monkeypatch, divergence, device):
    count_compilations(monkeypatch)
    assert_compiled_matches_float64(divergence, device)


def test_inductors_kernel_matches_float64(device):
    assert_compiled_matches_float64({"beta": 0.5}, device)
