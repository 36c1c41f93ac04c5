import pytest

from opsd.errors import UserError
from opsd.plugins import load_plugin
from opsd.rewards import Grader
from tests.support.parts import make_config

KEY = {"from_env": "OPSD_TEST_KEY"}


def received_by_a_plugin(arguments):
    return load_plugin("objective", "mine", arguments, "loss.routing", {"mine": lambda **given: given})()


def received_by_a_reward(arguments):
    received = {}

    def judge(**given):
        received.update(given)
        return lambda completions: [1.0]

    config = make_config({"reward.functions": {"name": judge, "arguments": arguments}})
    Grader(config)
    assert "made-up" not in str(config.resolved())
    return received


@pytest.mark.parametrize("load", [received_by_a_plugin, received_by_a_reward])
def test_a_variable_is_read_when_its_plugin_loads(monkeypatch, load):
    arguments = {"api_key": KEY, "servers": [{"headers": {"X-Key": KEY}, "port": 1}], "from_env": "as given"}
    for key in ("made-up-1", "made-up-2"):
        monkeypatch.setenv("OPSD_TEST_KEY", key)
        assert load(arguments) == {
            "api_key": key,
            "servers": [{"headers": {"X-Key": key}, "port": 1}],
            "from_env": "as given",
        }
    monkeypatch.setenv("OPSD_TEST_KEY", "")
    with pytest.raises(UserError, match="OPSD_TEST_KEY, which is empty"):
        load(arguments)
    monkeypatch.delenv("OPSD_TEST_KEY")
    with pytest.raises(UserError, match=r"the argument api_key of .* OPSD_TEST_KEY, which is not set"):
        load(arguments)
    with pytest.raises(UserError, match="the name of an environment variable") as refusal:
        load({"api_key": {"from_env": "made-up-1"}})
    assert "made-up" not in str(refusal.value)
