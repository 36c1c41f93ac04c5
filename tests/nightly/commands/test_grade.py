"""The ways for a reward to hang that the short suite leaves out."""

import signal

import pytest

from tests.support.checks.commands.json_commands import check_a_hung_reward_ends_the_process


@pytest.mark.parametrize("how", ["after its own alarm", "in asyncio", "in a thread"])
def test_a_reward_that_hangs_ends_the_process_with_its_name_and_row(tmp_path, how):
    check_a_hung_reward_ends_the_process(tmp_path, how, status=1)


def test_a_reward_that_hangs_in_c_is_killed(tmp_path):
    check_a_hung_reward_ends_the_process(tmp_path, "in C", status=-signal.SIGKILL)
