"""Compares a run on a launcher's two ranks with the same run in one process."""

import pytest

ACCELERATE = ["accelerate", "launch"]

# Changes to the `base` settings.
TWO_STEPS = {"train.steps": 2, "train.max_tokens_per_micro_batch": 200}


def assert_same_run(result, alone, engine):
    assert f"on 2 rank(s), under {engine}" in result.output
    assert "Rank 1: student on cpu, teacher on cpu" in result.output
    assert result.rollouts == alone.rollouts
    assert [step["loss"] for step in result.steps] == pytest.approx([step["loss"] for step in alone.steps], rel=1e-4)
