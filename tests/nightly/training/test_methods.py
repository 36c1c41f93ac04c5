"""Each method on two ranks, in a layout that the short suite leaves out. After a kill, it goes on bit for bit."""

import pytest

from tests.support.checks.training import methods
from tests.support.checks.training.methods import Trial
from tests.support.checks.training.runs import WHOLE_STEP, layout


@pytest.mark.parametrize(
    ("check", "stage", "budget"),
    [
        (methods.check_ppo_over_mini_batches_and_epochs, 3, WHOLE_STEP),
        (methods.check_sdpo_with_siblings_feedback_a_capped_ratio_and_an_ema, 0, 125),
        (methods.check_a_teacher_that_is_replaced_every_second_step, 3, WHOLE_STEP),
        (methods.check_sft_first_and_then_a_share_on_the_datas_own_replies, 3, WHOLE_STEP),
        (methods.check_a_kl_penalty_to_the_initial_student, 3, WHOLE_STEP),
        (methods.check_a_column_chooses_each_rows_teacher, 3, 125),
    ],
)
def test_a_method_is_the_naive_trainers_and_resumes_bit_for_bit(tmp_path, base, check, stage, budget):
    check(Trial(tmp_path, base | layout(stage, budget), ranks=2, killed=True, bit_for_bit=True))


@pytest.mark.parametrize(
    "loss",
    [{"top_k": 10, "top_k_tail": False, "beta": 1}, {"sampled_token": True, "sampled_token_clamp": 0.5}],
    ids=["the student's top k renormalised", "a clamped sampled token"],
)
def test_a_variant_of_the_divergence(tmp_path, base, loss):
    methods.check_a_variant_of_the_divergence(Trial(tmp_path, base | layout(2, 125), ranks=2), loss)
