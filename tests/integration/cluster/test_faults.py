"""Signals, full disks, no memory and dead ranks."""

import signal
from functools import partial

import pytest

from tests.support.checks.cluster.run_faults import (
    BACKWARD,
    LOSS,
    THREE_STEPS,
    assert_a_failed_save_leaves_the_last_checkpoint,
    assert_a_lack_of_memory_keeps_the_last_step,
    assert_a_silent_rank_ends_the_job,
    assert_resumes_after_a_signal,
    exhaust_memory,
    limit_file_size,
    train_whole,
)
from tests.support.interruptions import arm, train_until
from tests.support.ranks import train
from tests.support.runs import assert_identical, checkpoint_names


@pytest.fixture(scope="module")
def on_one_rank(resumable, tmp_path_factory):
    return train_whole(tmp_path_factory.mktemp("whole"), resumable | THREE_STEPS, ranks=1)


@pytest.fixture(scope="module")
def on_two_ranks(resumable, tmp_path_factory):
    return train_whole(tmp_path_factory.mktemp("whole"), resumable | THREE_STEPS, ranks=2)


def test_a_signal_to_one_rank_makes_all_finish_the_step_save_and_leave(tmp_path, on_two_ranks):
    assert_resumes_after_a_signal(tmp_path, on_two_ranks, signal.SIGTERM, "backward", share=0.1, saved_step=1)


def test_a_signal_cuts_a_lone_ranks_backward_pass_short(tmp_path, on_one_rank):
    """Half of the way through the run, the rank is in step 2."""
    assert_resumes_after_a_signal(tmp_path, on_one_rank, signal.SIGINT, "backward", share=0.5, saved_step=1)


def test_a_signal_does_not_cut_an_update_short(tmp_path, on_one_rank):
    assert_resumes_after_a_signal(tmp_path, on_one_rank, signal.SIGUSR1, "optimizer", share=0.3, saved_step=1)


def test_an_evaluation_that_a_signal_put_off_is_made_up(tmp_path, resumable, unbroken):
    assert [line["step"] for line in train_until(3, tmp_path, resumable).evaluations] == [0]
    assert_identical(train(tmp_path, resumable).succeeded(), unbroken)


def test_a_signal_before_the_first_step(tmp_path, resumable, unbroken):
    stopped = train(tmp_path, resumable, prepare=partial(arm, tmp_path, (0, "inference", 5), signal.SIGTERM))
    assert stopped.status == 143 and "Nothing was trained yet" in stopped.output and not checkpoint_names(stopped)
    assert_identical(train(tmp_path, resumable).succeeded(), unbroken)


def test_a_save_that_fails_on_the_second_rank_leaves_the_last_checkpoint_whole(tmp_path, on_two_ranks):
    assert_a_failed_save_leaves_the_last_checkpoint(tmp_path, on_two_ranks, failing_rank=1)


def test_a_final_model_that_does_not_fit_costs_no_training(tmp_path, resumable, unbroken):
    full = train(tmp_path, resumable, prepare=partial(limit_file_size, 0, 100_000)).refused("Cannot write the model")
    assert not list(full.folder.glob("final*"))
    resumed = train(tmp_path, resumable).succeeded()
    assert "Resuming after step 6" in resumed.output
    assert_identical(resumed, unbroken)


@pytest.mark.parametrize(
    ("target", "cuda", "settings", "advice"),
    [
        ("transformers.AutoModelForImageTextToText.from_pretrained", True, {}, "teacher.placement"),
        ("opsd.rollout.native.kv_cache.KVCache.add_prompts", False, {}, "Lower rollout.max_cache_tokens (131072)"),
        ("opsd.teacher.scoring.Teacher.score", True, {}, "Lower train.max_tokens_per_micro_batch (16384)"),
        (BACKWARD, False, {}, "lower loss.chunk_tokens (256)"),
        ("opsd.teacher.scoring.Teacher.score", False, {"train.gradient_accumulation_steps": 2}, "Raise train.grad"),
        ("torch.optim.AdamW.step", True, {}, "train.offload_optimizer"),
    ],
)
def test_out_of_memory_names_the_setting(tmp_path, base, target, cuda, settings, advice):
    train(tmp_path, base | settings, prepare=partial(exhaust_memory, target, cuda)).refused("Out of memory", advice)


@pytest.mark.parametrize(
    ("ranks", "layout", "target", "phase"),
    [
        (
            2,
            {"train.zero_stage": 2, "teacher.placement": "sharded"},
            "opsd.teacher.scoring.Teacher._run_forward_pass",
            "in the teacher's pass",
        ),
        (2, {"train.zero_stage": 3}, LOSS, "in the student's pass"),
    ],
    ids=["a sharded teacher", "the loss"],
)
def test_out_of_memory_on_one_rank_keeps_the_last_whole_step(tmp_path, on_one_rank, ranks, layout, target, phase):
    assert_a_lack_of_memory_keeps_the_last_step(tmp_path, on_one_rank, ranks, layout, target, phase)


def test_a_rank_that_falls_silent_in_a_backward_pass_ends_the_job(tmp_path, base):
    assert_a_silent_rank_ends_the_job(tmp_path, base | {"train.zero_stage": 3}, "backward")
