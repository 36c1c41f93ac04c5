"""SIGKILL inside a save. tests/nightly has the other moments and layouts."""

import pytest

from tests.support.kills import KINDS, assert_survives_a_kill


@pytest.mark.parametrize("killable", ["ZeRO-2"], indirect=True)
def test_a_run_that_is_killed_inside_a_save_ends_as_the_unbroken_one(tmp_path, killable):
    assert_survives_a_kill(tmp_path, killable, KINDS.index("save"))
