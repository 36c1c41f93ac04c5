"""Marks that run a test on some of the families, so that the short suite and the nightly tier can share a sweep."""

import pytest

from tests.support.families import BUILDERS

TEXT_FAMILIES = ("llama", "qwen3_5_text", "qwen3_moe")


def on_families(*names):
    """Give the `family` fixture only these families."""
    return pytest.mark.parametrize("family", names, indirect=True)


def on_families_but(*names):
    """Give the `family` fixture all the other families."""
    return on_families(*families_but(*names))


def families_but(*names):
    return [name for name in BUILDERS if name not in names]
