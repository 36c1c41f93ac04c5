"""Only the student trains, so a plug-in may hold no parameter that asks for a gradient."""

from functools import partial

import pytest
import torch

from opsd.errors import UserError
from opsd.objectives import load_terms
from opsd.plugins import TokenBatch
from tests.support.parts import make_config
from tests.support.spans import make_sample


class Scaled(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = torch.nn.Parameter(torch.tensor(2.0))

    def forward(self, batch):
        return self.scale * batch.student_logits[:, 0]


def through(batch, module):
    return module(batch)


def with_module_first(module, batch):
    return module(batch)


def loss_and_gradient(objective):
    (term,) = load_terms(make_config({"loss.routing": objective})).values()
    ids = torch.zeros(1, dtype=torch.long)
    batch = TokenBatch(torch.tensor([[3.0, 5.0]]), ids, ids, [make_sample([0])], 1, 1.0, None, None, None, None)
    return [result.tolist() for result in term.run(batch, torch.ones(1))]


@pytest.mark.parametrize("setting", ["loss.routing", "loss.token_weights"])
@pytest.mark.parametrize(
    "plugin",
    [
        f"{__name__}:Scaled",
        Scaled,
        Scaled(),
        Scaled().forward,
        partial(Scaled()),
        partial(through, module=Scaled()),
        partial(with_module_first, Scaled()),
    ],
    ids=["path", "class", "instance", "method", "partial", "keyword", "argument"],
)
def test_a_module_with_a_trainable_parameter_is_refused(setting, plugin):
    with pytest.raises(UserError, match=r"has the trainable parameter `\S*scale`, but only the student trains"):
        load_terms(make_config({setting: plugin}))


def test_a_parameter_that_a_closure_uses_is_refused_unless_it_gets_no_gradient():
    module = Scaled()
    with pytest.raises(UserError, match="uses a trainable parameter"):
        loss_and_gradient(lambda batch: module(batch))
    assert loss_and_gradient(lambda batch: module.scale.detach() * batch.student_logits[:, 0]) == [[6], [[2, 0]]]


def test_a_frozen_module_is_an_objective_like_any_other():
    assert loss_and_gradient(Scaled().requires_grad_(False)) == [[6], [[2, 0]]]
