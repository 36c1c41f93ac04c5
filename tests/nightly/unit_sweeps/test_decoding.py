"""Scheduling, paging and recording, on the decoders that tests/unit/rollout/test_decoding.py leaves out."""

import pytest

from tests.support.checks.models.decoding_checks import (
    DECODERS,
    assert_a_recorded_step_samples_the_same,
    assert_pages_bursts_and_preemption_change_no_sample,
)


@pytest.mark.parametrize("name", sorted(DECODERS.keys() - {"Qwen3.5"}))
def test_pages_bursts_and_preemption_change_no_sample(tmp_path, monkeypatch, name):
    assert_pages_bursts_and_preemption_change_no_sample(name, tmp_path, monkeypatch)


@pytest.mark.parametrize("name", sorted(DECODERS.keys() - {"Qwen3.5", "Qwen3-MoE with LoRA"}))
def test_a_recorded_step_samples_the_same(tmp_path, name):
    assert_a_recorded_step_samples_the_same(name, tmp_path)
