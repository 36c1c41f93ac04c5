"""SIGKILL at as many moments as --kill-moments says. Any ten moments in a row have every kind of event."""

from tests.support.kills import KINDS, assert_survives_a_kill


def test_a_killed_run_ends_as_the_unbroken_one(tmp_path, killable, kill_moment):
    # The short suite takes its moments from the first round of kinds.
    assert_survives_a_kill(tmp_path, killable, len(KINDS) + kill_moment)
