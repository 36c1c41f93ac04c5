"""A very long completion, and bfloat16 in the layouts that the short suite leaves out."""

import pytest

from tests.support.checks.training import long_completions


def test_a_completion_of_16384_tokens_is_sampled_and_trained(tmp_path):
    long_completions.check_a_long_completion_is_sampled_and_trained(tmp_path, tokens=16384)


@pytest.mark.parametrize(
    ("ranks", "layout"),
    [
        (1, {}),
        (2, {"train.zero_stage": 1}),
        (2, {"train.zero_stage": 3}),
        (1, {"train.zero_stage": 1, "train.offload_optimizer": True}),
        (1, {"train.zero_stage": 2, "train.offload_optimizer": True}),
    ],
    ids=str,
)
def test_bfloat16_gradients_add_up_in_float32(tmp_path, ranks, layout):
    long_completions.check_bfloat16_gradients_add_up_in_float32(tmp_path, ranks, layout)


@pytest.mark.parametrize(("stage", "offload"), [(0, False), (1, False), (1, True), (2, False), (2, True)])
def test_a_bfloat16_run_on_two_ranks_resumes_exactly(tmp_path, resumable, stage, offload):
    long_completions.check_a_bfloat16_run_resumes_exactly(tmp_path, resumable, 2, stage, offload)


def test_a_bfloat16_run_on_one_rank_under_zero_2_resumes_exactly(tmp_path, resumable):
    long_completions.check_a_bfloat16_run_resumes_exactly(tmp_path, resumable, 1, 2)
