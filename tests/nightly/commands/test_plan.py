"""`opsd plan` for more sizes of GPU and more models, and `auto` across a stop on two ranks."""

from functools import partial

import pytest

from tests.support.checks.commands.plan_command import (
    AUTO,
    check_the_published_number_of_weights,
    check_the_suggested_change_fits_and_is_needed,
    planned,
    wide_settings,
)
from tests.support.interruptions import train_until
from tests.support.published import ASSEMBLED
from tests.support.ranks import train
from tests.support.runs import assert_close, assert_identical


@pytest.mark.parametrize("memory", [24, 3])
def test_the_suggested_change_fits_and_each_part_of_it_is_needed(tmp_path, memory):
    check_the_suggested_change_fits_and_is_needed(partial(planned, tmp_path), wide_settings(tmp_path), memory)


def test_auto_changes_no_result_on_two_ranks_and_resumes_exactly(tmp_path, resumable, unbroken):
    settings = resumable | AUTO
    whole = train(tmp_path / "whole", settings, ranks=2).succeeded()
    assert_close(whole, unbroken)

    train_until(2, tmp_path, settings, ranks=2)
    resumed = train(tmp_path, settings, ranks=2).succeeded()
    assert_identical(resumed, whole)


# The short suite has the one that is left out.
@pytest.mark.parametrize("name", [name for name in ASSEMBLED if name != "Qwen3-VL-8B-Instruct"])
def test_an_assembled_config_has_the_published_number_of_weights(tmp_path, name):
    check_the_published_number_of_weights(tmp_path, name)
