"""`opsd plan` for more sizes of GPU and more models, and `auto` across a stop on two ranks."""

import os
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


@pytest.mark.parametrize("memory", [24, 5])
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


def with_a_fuller_second_node():
    """As if its teachers had no free GPU to go to."""
    from opsd.planning import memory

    if os.environ["RANK"] == "1":
        memory._RESERVE_FRACTION = 1e9


def test_nodes_that_differ_all_take_the_leanest_values(tmp_path, base):
    settings = base | {"train.prompts_per_step": 3}
    plain = train(tmp_path / "plain", settings).succeeded()

    settings |= AUTO | {"train.zero_stage": 3, "train.rank_timeout": 30}
    mixed = train(tmp_path, settings, ranks=2, prepare=with_a_fuller_second_node).succeeded()
    assert "max_tokens_per_micro_batch is 256" in mixed.output
    assert "checkpointing is true" in mixed.output
    assert "may not fit" in mixed.output
    assert_close(mixed, plain)
