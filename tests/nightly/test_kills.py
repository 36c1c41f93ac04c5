"""SIGKILL at as many moments as --kill-moments says."""

from tests.support.kills import assert_survives_a_kill


def test_a_killed_run_ends_as_the_unbroken_one(tmp_path, killable, kill_moment):
    assert_survives_a_kill(tmp_path, killable, kill_moment)
