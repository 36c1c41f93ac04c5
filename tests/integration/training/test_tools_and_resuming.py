"""Resuming notices a changed tool or environment, and not the state that they keep."""

import pytest

import opsd
from tests.support import games
from tests.support.checks.training.episodes import write_game


def make_tool(factor):
    def scale(number: int) -> int:
        """Multiply a number.

        Args:
            number: The number.
        """
        return factor * number

    return scale


def make_environment(greeting):
    class Counted(games.Echo):
        resets = 0

        def reset(self, **row):
            Counted.resets += 1
            super().reset(**row)
            return greeting

    return Counted


def test_a_finished_run_is_told_from_one_of_other_tools_or_another_environment(tmp_path):
    settings = write_game(tmp_path, layers=1) | {"output_dir": tmp_path / "run", "logging.wandb": "disabled"}

    def train(tool, environment):
        changes = {"train.steps": 1, "rollout.tools": [tool], "rollout.environment": environment}
        return opsd.train({}, **settings | changes)

    used = make_environment(" Hi.")
    first = train(make_tool(2), used)
    assert used.resets
    assert train(make_tool(2), used).metrics == first.metrics
    with pytest.raises(opsd.UserError) as refusal:
        train(make_tool(3), make_environment(" Ho."))
    assert "scale reads factor, which has changed" in str(refusal.value)
    assert "Counted reads greeting, which has changed" in str(refusal.value)
    assert "resets" not in str(refusal.value)
