"""Objectives on hidden states inside the chunked loss, against plain autograd in float64."""

import copy
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest
import torch
from torch import nn

from opsd.alignment import LocalScores
from opsd.errors import UserError
from opsd.models import Head
from opsd.objectives import Loss, chunked_loss, load_terms
from opsd.objectives.chunked_loss import token_loss
from opsd.objectives.targets import LossSpan
from opsd.types import Alignment
from tests.support.naive import kl
from tests.support.parts import make_config
from tests.support.spans import make_sample

TOKENS = 11
WIDTH = 50
STUDENT_SIZE = 6
TEACHER_SIZE = 9
CHUNK = 4


class Projected(nn.Module):
    def __init__(self, reads):
        super().__init__()
        self.reads = reads
        self.linear = nn.Linear(STUDENT_SIZE, TEACHER_SIZE)

    def forward(self, batch):
        if self.reads == "teacher alone":
            return (batch.teacher_hidden @ self.linear.weight).square().sum(-1)
        with torch.no_grad():
            batch.log("size", batch.student_hidden.norm(dim=-1))  # a later read must still have its gradient
        # In place, which must not reach the next objective.
        loss = batch.teacher_hidden.sub_(self.linear(batch.student_hidden)).square().mean(-1)
        if self.reads == "logits too":
            return loss * batch.student_logits.softmax(-1)[:, 0]
        return loss


class Case:
    def __init__(self):
        torch.manual_seed(0)
        self.hidden = torch.randn(TOKENS, STUDENT_SIZE, requires_grad=True)
        self.head = Head(torch.randn(WIDTH, STUDENT_SIZE, requires_grad=True), cap=5.0)
        self.teacher = LocalScores(torch.randn(TOKENS, TEACHER_SIZE), Head(torch.randn(WIDTH, TEACHER_SIZE)))
        self.weights = torch.rand(TOKENS)

    def chunked(self, module, with_distil, reads_logits):
        """Return the loss, and its gradients in the hidden states, the head and the module's weight."""
        routing = [module, "distil"] if with_distil else [module]
        config = make_config({"loss.routing": routing, "loss.beta": 1, "loss.chunk_tokens": CHUNK})
        terms = load_terms(config)
        (name,) = terms.keys() - {"distil"}
        terms[name] = replace(terms[name], reads_logits=reads_logits)
        ids = torch.zeros(TOKENS, dtype=torch.long)
        weights = dict.fromkeys(reversed(terms), self.weights)
        span = LossSpan([make_sample([0])] * TOKENS, ids, ids, weights, None, with_distil, lambda _: self.teacher)
        loss, _ = token_loss(self.hidden, self.head, [span], Loss(terms, config, WIDTH, 1))
        of_module = terms[name].modules.take_gradients()[module.linear.weight]
        return loss, *torch.autograd.grad(loss, [self.hidden, self.head.weight]), of_module

    def dense(self, module, with_distil):
        module = copy.deepcopy(module).double()
        hidden = self.hidden.double()
        weight = self.head.weight.double()
        logits = 5 * (hidden @ weight.T / 5).tanh()
        teacher_hidden = self.teacher.rows.double()
        teacher_logits = teacher_hidden @ self.teacher.head.weight.double().T
        batch = SimpleNamespace(
            student_hidden=hidden, student_logits=logits, teacher_hidden=teacher_hidden, log=lambda *_: None
        )
        losses = module(batch) + with_distil * kl(logits.log_softmax(-1), teacher_logits.log_softmax(-1))
        loss = losses @ self.weights.double()
        return loss, *torch.autograd.grad(loss, [hidden, weight, module.linear.weight])


@pytest.mark.parametrize("reads_logits", [False, True], ids=["by blocks", "by pieces"])
@pytest.mark.parametrize("with_distil", [False, True])
@pytest.mark.parametrize("reads", ["hidden", "logits too", "teacher alone"])
def test_the_loss_and_all_gradients_are_those_of_autograd(monkeypatch, reads, with_distil, reads_logits):
    monkeypatch.setattr("opsd.objectives.loss.piece_tokens", lambda *_: 3)
    case = Case()
    module = Projected(reads)
    found = case.chunked(module, with_distil, reads_logits)
    torch.testing.assert_close(found, case.dense(module, with_distil), check_dtype=False, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(("reads", "chunks_with_products"), [("hidden", 0), ("logits too", 3)])
def test_a_loss_on_hidden_states_alone_needs_no_backward_product_with_the_head(reads, chunks_with_products):
    with (
        patch.object(chunked_loss, "linear_float32", wraps=chunked_loss.linear_float32) as into_hidden,
        patch.object(chunked_loss._HeadGradient, "add") as into_head,
    ):
        Case().chunked(Projected(reads), with_distil=False, reads_logits=False)
    assert into_hidden.call_count == into_head.call_count == chunks_with_products


def test_a_token_that_a_teacher_of_other_ids_has_not_read_has_no_loss():
    case = Case()
    module = Projected("hidden")
    is_read = np.arange(TOKENS) % 3 > 0
    rows = np.arange(TOKENS) // 2
    scores = case.teacher
    case.teacher = replace(scores, alignment=Alignment(np.zeros(TOKENS), is_read, rows, rows, rows, rows))
    found = case.chunked(module, with_distil=False, reads_logits=False)
    case.teacher = replace(scores, rows=scores.rows[rows])
    case.weights = case.weights * torch.from_numpy(is_read)
    torch.testing.assert_close(found, case.dense(module, with_distil=False), check_dtype=False, rtol=1e-5, atol=1e-5)


def test_a_parameters_gradient_that_is_not_finite_names_its_objective():
    class Root(Projected):
        def forward(self, batch):
            return super().forward(batch) + (0 * self.linear.bias).sqrt().sum()

    with pytest.raises(UserError, match="Root gave one of its parameters a gradient that is NaN"):
        Case().chunked(Root("hidden"), with_distil=False, reads_logits=False)
