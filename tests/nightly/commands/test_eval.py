"""`opsd eval` of a fully trained model, and sampled evaluations across a kill."""

import signal

from tests.support.eval_command import check_a_run_answers_as_generate_does, two_sampled_sets
from tests.support.interruptions import train_until
from tests.support.ranks import train
from tests.support.runs import assert_identical


def test_a_full_run_its_final_model_and_its_checkpoint_answer_as_generate_does(tmp_path, base, rows):
    check_a_run_answers_as_generate_does(tmp_path, base, rows)


def test_sampled_evaluations_of_named_sets_are_the_same_after_a_kill(tmp_path, resumable, rows):
    settings = resumable | two_sampled_sets(rows) | {"train.steps": 3, "train.zero_stage": 3, "train.eval_every": 2}
    whole = train(tmp_path / "whole", settings, ranks=2).succeeded()
    train_until(3, tmp_path, settings, ranks=2, number=signal.SIGKILL)
    resumed = train(tmp_path, settings, ranks=2).succeeded()
    assert_identical(resumed, whole)
