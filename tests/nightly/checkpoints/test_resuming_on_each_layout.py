"""A run goes on across numbers of ranks and ZeRO stages, in bfloat16, and past an image that goes bad on one rank."""

import pytest

from tests.support.checks.checkpoints.lost_images import assert_a_bad_image_costs_no_step
from tests.support.checks.checkpoints.resumes import assert_ends_close, assert_resumes_bit_for_bit, three_steps
from tests.support.interruptions import train_until
from tests.support.ranks import train


@pytest.mark.parametrize(
    ("ranks", "stage", "later_ranks", "later_stage"),
    [(2, 2, 1, 2), (2, 3, 1, 3), (2, 1, 3, 3), (2, 0, 1, 2)],
)
def test_another_number_of_ranks_or_another_stage(
    tmp_path, resumable, unbroken, ranks, stage, later_ranks, later_stage
):
    train_until(3, tmp_path, resumable | {"train.zero_stage": stage}, ranks)
    result = train(tmp_path, resumable | {"train.zero_stage": later_stage}, later_ranks).succeeded()
    assert "Resuming after step 3" in result.output
    assert_ends_close(result, unbroken)


@pytest.mark.parametrize(("stage", "offload"), [(1, False), (2, True), (3, True)])
def test_bfloat16_resumes_from_its_float32_masters(tmp_path, resumable, stage, offload):
    settings = three_steps(resumable) | {"student.dtype": "bfloat16", "data.eval": None}
    settings |= {"train.zero_stage": stage, "train.offload_optimizer": offload}
    assert_resumes_bit_for_bit(tmp_path, settings, ranks=2)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_ddp_resumes_bit_for_bit(tmp_path, resumable, dtype):
    """It gets three ranks, since with two the order of a sum cannot matter."""
    settings = three_steps(resumable) | {"student.dtype": dtype, "train.zero_stage": 0, "data.eval": None}
    assert_resumes_bit_for_bit(tmp_path, settings, ranks=3)


def test_an_image_that_goes_bad_on_one_rank_costs_no_step(tmp_path, base):
    assert_a_bad_image_costs_no_step(tmp_path, base, ranks=2, stage=3)
