"""The methods that recipes need, over several steps, against a naive trainer.

A method that carries a teacher or a schedule from step to step is killed in its last step, and resumed.
"""

from tests.support.checks.training import methods
from tests.support.checks.training.methods import Trial
from tests.support.checks.training.runs import layout


def test_ppo_over_mini_batches_and_epochs(tmp_path, base):
    methods.check_ppo_over_mini_batches_and_epochs(Trial(tmp_path, base | layout(2, 125), ranks=2))


def test_sdpo_with_siblings_feedback_a_capped_ratio_and_an_ema(tmp_path, base):
    trial = Trial(tmp_path, base | layout(3), ranks=2, killed=True)
    methods.check_sdpo_with_siblings_feedback_a_capped_ratio_and_an_ema(trial)


def test_a_teacher_that_is_replaced_every_second_step(tmp_path, base):
    trial = Trial(tmp_path, base | layout(0, 125), ranks=2, killed=True)
    methods.check_a_teacher_that_is_replaced_every_second_step(trial)


def test_sft_first_and_then_a_share_on_the_datas_own_replies(tmp_path, base):
    methods.check_sft_first_and_then_a_share_on_the_datas_own_replies(Trial(tmp_path, base | layout(0), killed=True))


def test_a_divergence_over_the_teachers_top_k_and_a_tail(tmp_path, base):
    methods.check_a_variant_of_the_divergence(Trial(tmp_path, base), {"top_k": 10, "top_k_by": "teacher"})


def test_a_kl_penalty_to_the_initial_student(tmp_path, base):
    methods.check_a_kl_penalty_to_the_initial_student(Trial(tmp_path, base | layout(0), killed=True))
