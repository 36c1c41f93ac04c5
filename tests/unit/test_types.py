import pytest

from opsd.types import FinishReason, Trajectory


@pytest.mark.parametrize(
    ("ids", "reason"),
    [
        ((5, 2), FinishReason.STOP_ID),
        ((5, 6, 2), FinishReason.STOP_ID),
        ((2, 6, 7), FinishReason.LENGTH),
        ((5, 6), FinishReason.STOP_STRING),
    ],
)
def test_why_a_completion_ended(ids, reason):
    assert FinishReason.of(ids, stop_ids=[2], max_new_tokens=3) == reason


@pytest.mark.parametrize(
    ("loss_mask", "sampler_logprobs"), [((True,), None), ((False, False), None), ((True, False), (-1.0, -2.0))]
)
def test_a_trajectory_whose_parts_disagree_is_refused(loss_mask, sampler_logprobs):
    with pytest.raises(ValueError):
        Trajectory((5, 6), loss_mask, FinishReason.LENGTH, sampler_logprobs)
