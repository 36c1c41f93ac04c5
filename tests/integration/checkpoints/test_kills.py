"""SIGKILL in a save, in a backward pass and in a deletion. tests/nightly has more moments."""

import pytest

from tests.support.kills import assert_survives_a_kill


@pytest.mark.parametrize("kill_moment", range(3))
def test_a_killed_run_ends_as_the_unbroken_one(tmp_path, killable, kill_moment):
    assert_survives_a_kill(tmp_path, killable, kill_moment)
