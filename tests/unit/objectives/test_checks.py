"""On a GPU, a plug-in's values are checked once a micro-batch, with the errors that a CPU raises at once."""

import pytest
import torch

from opsd.errors import UserError
from opsd.models.layers.head import Head
from opsd.objectives import checks
from tests.support.spans import loss_of

TOKENS = 6
on_both_devices = pytest.mark.parametrize("device", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)], indirect=True)


@pytest.fixture(autouse=True)
def checks_wait_on_a_cpu_too(monkeypatch, device):
    if device.type == "cpu":
        monkeypatch.setattr(checks, "_is_on_host", lambda _: False)


def run_objective(objective, device, teacher_weight=1.0):
    hidden = torch.ones(TOKENS, 1, device=device)
    head = Head(torch.ones(8, 1, device=device))
    teacher_head = Head(torch.full((8, 1), teacher_weight, device=device))
    settings = {"routing": objective, "chunk_tokens": 2, "compile": False}
    return loss_of(hidden, head, hidden, teacher_head, torch.ones(TOKENS), **settings)[0]


@on_both_devices
@pytest.mark.parametrize(
    ("fault", "message"),
    [("loss", "a loss that is NaN or infinite, for token 3 of a sample of row r"), ("metric", "its metric odd is NaN")],
)
def test_a_fault_in_one_chunk_is_raised_after_the_last(device, fault, message):
    calls = []

    def objective(batch):
        calls.append(len(batch.ids))
        infinite_at_3 = 1 / (batch.positions - 3)
        batch.log("odd", infinite_at_3 if fault == "metric" else 1.0)
        return batch.logprobs + (infinite_at_3 if fault == "loss" else 0)

    with pytest.raises(UserError, match=message):
        run_objective(objective, device)
    assert sum(calls) == TOKENS


@on_both_devices
def test_a_models_logits_that_are_not_finite_are_not_the_plugins_fault(device):
    loss = run_objective(lambda batch: batch.logprobs * batch.teacher_logits[:, 0], device, teacher_weight=torch.nan)
    assert loss.isnan()
