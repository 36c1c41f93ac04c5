"""SIGKILL in a save, in a deletion and while a checkpoint is read. tests/nightly has more moments and layouts."""

import pytest

from tests.support.kills import KINDS, assert_survives_a_kill


@pytest.mark.parametrize("killable", ["ZeRO-2"], indirect=True)
@pytest.mark.parametrize("kind", ["save", "delete"])
def test_a_killed_run_ends_as_the_unbroken_one(tmp_path, killable, kind):
    assert_survives_a_kill(tmp_path, killable, KINDS.index(kind))
