import pytest

from opsd.reporting.health import HealthMonitor
from tests.support.parts import make_config

HEALTHY = {"completion/mean_length": 40, "entropy/student": 1.0, "route/right": 0.3, "route/wrong": 0.3}
HEALTHY |= {f"completion/{name}_rate": 0.05 for name in ("cap", "repetition", "identical", "hint")}
HEALTHY["route/all_wrong"] = 0.4


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({}, None),
        ({"completion/mean_length": 10}, "have shrunk"),
        ({"completion/cap_rate": 0.9}, "rollout.max_new_tokens (256)"),
        ({"completion/repetition_rate": 0.5}, "repeat themselves"),
        ({"completion/identical_rate": 1}, "all samples are the same"),
        ({"entropy/student": 0.01}, "entropy has collapsed"),
        ({"completion/hint_rate": 0.3}, "cite a hint"),
        ({"route/right": 0}, "`right` has had no tokens"),
    ],
)
def test_a_lasting_sign_is_said_once_and_one_odd_step_is_not(change, words):
    health = HealthMonitor(make_config({"loss.routing": "dyme", "rollout.samples_per_prompt": 4}))
    steps = [HEALTHY] * 6 + [HEALTHY | change] + [HEALTHY] * 6
    assert not any(map(health.new_warnings, steps))
    said = [warning for _ in range(40) for warning in health.new_warnings(HEALTHY | change)]
    assert [words in warning for warning in said] == [True] * bool(words)


HEALTHY_EPISODES = HEALTHY | {
    "episode/mean_turns": 4,
    "episode/call_failure_rate": 0.3,
    "episode/tool_use_rate": 0.1,
    "episode/dropped_observation_rate": 0.05,
    "episode/cut_turn_rate": 0.1,
}


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"completion/mean_length": 10, "episode/mean_turns": 1}, None),
        ({"completion/mean_length": 10}, "Turns have shrunk from 10 to"),
        ({"episode/call_failure_rate": 1}, "100% of the student's calls fail"),
        ({"episode/tool_use_rate": 0}, "calls none"),
        ({"episode/dropped_observation_rate": 0.9, "completion/cap_rate": 0.9}, "an observation does not fit"),
        ({"episode/cut_turn_rate": 0.9, "completion/cap_rate": 0.9}, "Raise rollout.max_turn_tokens (32)"),
        ({"completion/cap_rate": 0.9}, "rollout.max_new_tokens (256) or rollout.max_turn_tokens (32)"),
    ],
)
def test_each_trouble_of_episodes_gets_one_warning_and_needing_fewer_turns_gets_none(change, words):
    health = HealthMonitor(make_config({"rollout.environment": "games:Game", "rollout.max_turn_tokens": 32}))
    assert not any(map(health.new_warnings, [HEALTHY_EPISODES] * 6))
    said = [warning for _ in range(10) for warning in health.new_warnings(HEALTHY_EPISODES | change)]
    assert [words in warning for warning in said] == [True] * bool(words)
