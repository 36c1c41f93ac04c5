import pytest

from tests.support.checks.training.trl_parity import check_the_loss_equals_trls


@pytest.mark.parametrize("beta", [0.0, 0.5, 1.0])
def test_the_loss_equals_that_of_trls_distillation_trainer(tmp_path, beta):
    check_the_loss_equals_trls(tmp_path, beta)
