"""What NCCL sends to a server is what the server would read from a merged folder."""

import pytest

from tests.support.checks.checkpoints.sent_weights import SHORT_CASES, assert_sent_weights_are_those_of_a_written_folder


@pytest.mark.parametrize(("family_name", "training"), SHORT_CASES)
def test_the_weights_have_the_names_and_values_of_a_written_folder(tmp_path, family_name, training):
    assert_sent_weights_are_those_of_a_written_folder(tmp_path, family_name, training)
