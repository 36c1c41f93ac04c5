"""Signals, full disks, no memory and dead ranks, at the moments and in the layouts that the short suite leaves out."""

import signal

import pytest

from tests.support.checks.cluster.run_faults import (
    SAMPLER,
    THREE_STEPS,
    assert_a_failed_save_leaves_the_last_checkpoint,
    assert_a_lack_of_memory_keeps_the_last_step,
    assert_a_silent_rank_ends_the_job,
    assert_resumes_after_a_signal,
    train_whole,
)


@pytest.fixture(scope="module")
def on_one_rank(resumable, tmp_path_factory):
    return train_whole(tmp_path_factory.mktemp("whole"), resumable | THREE_STEPS, ranks=1)


@pytest.fixture(scope="module")
def on_two_ranks(resumable, tmp_path_factory):
    return train_whole(tmp_path_factory.mktemp("whole"), resumable | THREE_STEPS, ranks=2)


def test_a_signal_to_one_rank_cuts_the_sampling_of_all_short(tmp_path, on_two_ranks):
    assert_resumes_after_a_signal(tmp_path, on_two_ranks, signal.SIGINT, "inference", share=0.75, saved_step=2)


def test_a_signal_to_one_rank_does_not_cut_a_save_short(tmp_path, on_two_ranks):
    assert_resumes_after_a_signal(tmp_path, on_two_ranks, signal.SIGUSR1, "save", share=0.1, saved_step=2)


def test_a_signal_cuts_a_lone_ranks_forward_pass_short(tmp_path, on_one_rank):
    """Half of the way through the run, the rank is in step 2."""
    assert_resumes_after_a_signal(tmp_path, on_one_rank, signal.SIGTERM, "forward", share=0.5, saved_step=1)


def test_a_save_that_fails_on_the_main_rank_leaves_the_last_checkpoint_whole(tmp_path, on_two_ranks):
    assert_a_failed_save_leaves_the_last_checkpoint(tmp_path, on_two_ranks, failing_rank=0)


@pytest.mark.parametrize(
    ("stage", "target", "phase"),
    [
        (3, SAMPLER, "while sampling"),
        (0, "opsd.models.backbones.packed.PackedBackbone.forward", "in the teacher's pass"),
    ],
    ids=["the sampler", "a whole teacher"],
)
def test_out_of_memory_on_one_of_two_ranks_keeps_the_last_whole_step(tmp_path, on_one_rank, stage, target, phase):
    assert_a_lack_of_memory_keeps_the_last_step(tmp_path, on_one_rank, 2, {"train.zero_stage": stage}, target, phase)


def test_a_rank_that_falls_silent_while_it_samples_ends_the_job(tmp_path, base):
    assert_a_silent_rank_ends_the_job(tmp_path, base | {"train.zero_stage": 2}, "inference")
