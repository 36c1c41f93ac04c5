from types import SimpleNamespace

import pytest

from opsd.step.episode_metrics import episode_metrics
from opsd.types import FinishReason, View
from tests.support.recorded_episodes import calculation, episode, observed, rollout_of, turn
from tests.support.runs import undocumented

WITH_TOOLS = SimpleNamespace(student=View((), (), tools="[{}]"))
WITHOUT_TOOLS = SimpleNamespace(student=View((), ()))


def test_turns_calls_and_endings_are_counted():
    answered = episode(turn("4"), finish_reason=FinishReason.STOP_ID, reward=1.0)
    dropped = episode(turn("Look."), finish_reason=FinishReason.LENGTH, dropped_observation=True)
    cut_turn = turn("b", finish_reason=FinishReason.LENGTH)
    cut = episode(turn("a", observed("More")), cut_turn, finish_reason=FinishReason.LENGTH)
    rollouts = [rollout_of(calculation(), answered), rollout_of(dropped, cut), rollout_of()]
    metrics = episode_metrics([WITH_TOOLS, WITHOUT_TOOLS, WITH_TOOLS], rollouts)
    assert metrics == pytest.approx(
        {
            "episode/mean_turns": 6 / 4,
            "episode/max_turns": 2,
            "episode/cut_turn_rate": 1 / 6,
            "episode/observation_tokens": len("3\nErrorMore") / 4,
            "episode/dropped_observation_rate": 1 / 4,
            "episode/end/stop_id": 1 / 4,
            "episode/end/stop_string": 0,
            "episode/end/environment": 0,
            "episode/end/turns": 1 / 4,
            "episode/end/length": 2 / 4,
            "episode/calls": 3 / 4,
            "episode/failed_calls": 1 / 4,
            "episode/call_failure_rate": 1 / 2,
            "episode/tool_use_rate": 1 / 2,
            "reward/environment": 3 / 4,
        }
    )
    assert undocumented(metrics) == []


def test_a_game_has_no_shares_of_calls_and_a_step_of_demonstrations_has_no_metrics():
    metrics = episode_metrics([WITHOUT_TOOLS], [rollout_of(episode(turn("e4")))])
    assert metrics["episode/calls"] == metrics["episode/failed_calls"] == 0
    assert not {"episode/call_failure_rate", "episode/tool_use_rate", "reward/environment"} & metrics.keys()
    assert episode_metrics([WITH_TOOLS], [rollout_of()]) == {}
