import pytest

from opsd.reporting.health import Health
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
    health = Health(make_config({"loss.routing": "dyme", "rollout.samples_per_prompt": 4}))
    steps = [HEALTHY] * 6 + [HEALTHY | change] + [HEALTHY] * 6
    assert not any(map(health.new_warnings, steps))
    said = [warning for _ in range(40) for warning in health.new_warnings(HEALTHY | change)]
    assert [words in warning for warning in said] == [True] * bool(words)
