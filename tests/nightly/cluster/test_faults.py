"""Signals, full disks, no memory and dead ranks, at the moments and in the layouts that the short suite leaves out."""

import signal

import pytest

from tests.support.checks.cluster.run_faults import (
    BACKWARD,
    SAMPLER,
    STUDENT_LAYER,
    THREE_STEPS,
    assert_a_failed_save_leaves_the_last_checkpoint,
    assert_a_lack_of_memory_keeps_the_last_step,
    assert_a_silent_rank_ends_the_job,
    assert_resumes_after_a_signal,
    exhaust_memory_in_step,
    train_whole,
)
from tests.support.ranks import train
from tests.support.runs import assert_close, checkpoint_names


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


# By name: the number of ranks, the settings, the function that runs out of memory, and the phase that the error names.
LACKS_OF_MEMORY = {
    "the sampler": (2, {"train.zero_stage": 3}, SAMPLER, "while sampling"),
    "a whole teacher": (
        2,
        {"train.zero_stage": 0},
        "opsd.models.backbones.packed.PackedBackbone.forward",
        "in the teacher's pass",
    ),
    "the student's network": (
        2,
        {"train.zero_stage": 2, "train.reuse_prompt_pass": False},
        STUDENT_LAYER,
        "in the student's pass",
    ),
    "a lone rank's backward pass": (1, {"train.zero_stage": 3}, BACKWARD, "in the student's pass"),
}


@pytest.mark.parametrize("case", LACKS_OF_MEMORY)
def test_out_of_memory_on_one_rank_keeps_the_last_whole_step(tmp_path, on_one_rank, case):
    assert_a_lack_of_memory_keeps_the_last_step(tmp_path, on_one_rank, *LACKS_OF_MEMORY[case])


@pytest.mark.parametrize(("stage", "event"), [(2, "inference"), (0, "backward")])
def test_a_rank_that_falls_silent_ends_the_job(tmp_path, base, stage, event):
    assert_a_silent_rank_ends_the_job(tmp_path, base | {"train.zero_stage": stage}, event)


def exhaust_memory_in_the_backward_pass_of_step_4():
    # Rank 1 would wait for rank 0 to report the error, but rank 0 is inside a collective call and never hears of it.
    pytest.MonkeyPatch().setattr("opsd.cli._GRACE_SECONDS", 0)
    exhaust_memory_in_step(4, BACKWARD, cuda=True)


def test_out_of_memory_among_collective_calls_leaves_the_last_checkpoint(tmp_path, resumable, unbroken):
    settings = resumable | {"data.eval": None}
    failed = train(tmp_path, settings, 2, prepare=exhaust_memory_in_the_backward_pass_of_step_4)
    assert failed.status != 0
    assert "Out of memory in the student's pass" in failed.output
    assert checkpoint_names(failed) == ["step-000002"]
    assert_close(train(tmp_path, settings, 2).succeeded(), unbroken)
