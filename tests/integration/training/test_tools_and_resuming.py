"""Tools and environments in a whole run: what it records of them, and the loop that they share with rewards."""

import asyncio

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


def test_an_async_reward_runs_on_the_loop_of_an_async_environment(tmp_path):
    class Connected(games.Echo):
        async def reset(self, **row):
            self.loop = asyncio.get_running_loop()
            super().reset(**row)

    shares_loop = []

    async def judge(environments):
        shares_loop.extend(environment.loop is asyncio.get_running_loop() for environment in environments)
        return [0.0] * len(environments)

    settings = write_game(tmp_path, layers=1) | {"output_dir": tmp_path / "run", "logging.wandb": "disabled"}
    settings |= {"rollout.environment": Connected, "reward.functions": [judge], "loss.routing": ["distil", "grpo"]}
    opsd.train({}, **settings | {"train.steps": 1})
    assert set(shares_loop) == {True}
