"""Each branch of the compiled divergence, over chunks of two lengths."""

import pytest

from tests.support.checks.models.compiled_loss import DIVERGENCES, assert_compiled_equals_plain


@pytest.mark.parametrize("divergence", DIVERGENCES, ids=str)
def test_the_compiled_divergence_equals_the_plain_one(monkeypatch, caplog, divergence, device):
    assert_compiled_equals_plain(monkeypatch, caplog, divergence, device)
