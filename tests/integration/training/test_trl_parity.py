from tests.support.checks.training.trl_parity import check_the_loss_equals_trls


def test_the_loss_equals_that_of_trls_distillation_trainer(tmp_path):
    # At 0.5 the divergence is symmetric, and would not show which model beta weighs.
    check_the_loss_equals_trls(tmp_path, beta=0.3)
