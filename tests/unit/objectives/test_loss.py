from math import log

import pytest
import torch

from opsd.batching.packing import pack
from opsd.models.layers.head import Head
from opsd.objectives.divergence import DIVERGENCE_METRICS, divergence
from tests.support import checkpoints
from tests.support.objectives import dense_divergence
from tests.support.oracle import dense_metrics
from tests.support.parts import ShapeLog, make_groups, make_models, student_loss
from tests.support.spans import loss_of

on_both_devices = pytest.mark.parametrize("device", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)], indirect=True)

FORWARD = 0.5 * log(0.5 / 0.2) + 0.25 * log(0.25 / 0.2) + 0.25 * log(0.25 / 0.6)
REVERSE = 0.2 * log(0.2 / 0.5) + 0.2 * log(0.2 / 0.25) + 0.6 * log(0.6 / 0.25)


def distillation_loss(hidden, head, teacher_hidden, teacher_head, weights, settings, ids=None):
    loss, stats = loss_of(hidden, Head(head), teacher_hidden, Head(teacher_head), weights, ids, **settings)
    return loss, {"loss": stats.divergence, **stats.metrics}


def on_paper(beta, m1, m2, m3):
    from_teacher = 0.5 * log(0.5 / m1) + 0.25 * log(0.25 / m2) + 0.25 * log(0.25 / m3)
    return beta * from_teacher + (1 - beta) * (0.2 * log(0.2 / m1) + 0.2 * log(0.2 / m2) + 0.6 * log(0.6 / m3))


@pytest.mark.parametrize(
    ("beta", "expected"),
    [(0, FORWARD), (0.1, on_paper(0.1, 0.23, 0.205, 0.565)), (0.5, on_paper(0.5, 0.35, 0.225, 0.425)), (1, REVERSE)],
)
def test_three_tokens_worked_out_on_paper(beta, expected):
    loss, _, metrics = divergence(torch.tensor([[0.2, 0.2, 0.6]]).log(), torch.tensor([[0.5, 0.25, 0.25]]).log(), beta)
    entropies = [-0.4 * log(0.2) - 0.6 * log(0.6), 1.5 * log(2)]
    found = [each.item() for each in (loss, *map(metrics.get, DIVERGENCE_METRICS))]
    assert found == pytest.approx([expected, FORWARD, REVERSE, *entropies, 0], rel=1e-5)


@pytest.mark.parametrize("beta", [0, 0.1, 0.5, 1])
@pytest.mark.parametrize(("widths", "chunk", "temperature"), [((50, 50), 256, 1), ((50, 57), 4, 0.5), ((57, 50), 1, 3)])
def test_value_and_gradients_match_dense_autograd(beta, widths, chunk, temperature):
    torch.manual_seed(0)
    hidden, head = torch.randn(11, 8, requires_grad=True), torch.randn(widths[0], 8, requires_grad=True)
    teacher_hidden, teacher_head, weights = torch.randn(11, 12), torch.randn(widths[1], 12), torch.rand(11)
    settings = {"beta": beta, "temperature": temperature, "chunk_tokens": chunk}
    loss, by_token = distillation_loss(hidden, head, teacher_hidden, teacher_head, weights, settings)
    logits = hidden.double() @ head.double().T, teacher_hidden.double() @ teacher_head.double().T
    dense = {name: (values * weights).sum() for name, values in dense_metrics(*logits, beta, temperature).items()}
    found = {name: (values @ weights.double()).item() for name, values in by_token.items()}
    assert found == pytest.approx({name: total.item() for name, total in dense.items()}, rel=1e-5)
    found, expected = (torch.autograd.grad(3 * value, (hidden, head)) for value in (loss, dense["loss"]))
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("scale", "cap"), [(1, None), (0.3, None), (1, 2.0), (4, 3.0)])
def test_a_bias_a_scale_and_a_soft_cap_match_dense_autograd(scale, cap):
    torch.manual_seed(0)
    hidden, weight, bias = (torch.randn(shape, requires_grad=True) for shape in ((11, 8), (57, 8), (57,)))
    teacher_hidden, theirs, weights = (
        torch.randn(11, 12),
        Head(torch.randn(50, 12), torch.randn(50), 0.5, 1.5),
        torch.rand(11),
    )
    loss, _ = loss_of(hidden, Head(weight, bias, scale, cap), teacher_hidden, theirs, weights, chunk_tokens=4)
    logits = scale * (hidden @ weight.T + bias).double()
    teacher_logits = 1.5 * ((teacher_hidden @ theirs.weight.T + theirs.bias).double() / 3).tanh()
    dense = (
        dense_metrics(cap * (logits / cap).tanh() if cap else logits, teacher_logits, 0.5)["loss"] @ weights.double()
    )
    found, expected = ((each.float(), *torch.autograd.grad(each, (hidden, weight, bias))) for each in (loss, dense))
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("beta", [0, 0.3, 1])
@pytest.mark.parametrize(
    "variant",
    [
        *({"clip": 0.05}, {"top_k": 5}, {"top_k": 49}, {"top_k": 99}, {"top_k": 5, "clip": 0.05}),
        *({"top_k": 5, "top_k_by": "teacher", "top_k_tail": tail} for tail in (True, False)),
        {"top_k": 5, "top_k_tail": False},
        {"sampled_token": True},
        {"sampled_token": True, "sampled_token_clamp": 1.5},
    ],
    ids=str,
)
def test_each_variant_matches_dense_autograd(beta, variant):
    torch.manual_seed(0)
    hidden, head = torch.randn(11, 8, requires_grad=True), torch.randn(50, 8, requires_grad=True)
    teacher_hidden, teacher_head, weights, ids = (
        torch.randn(11, 4),
        torch.randn(50, 4),
        torch.rand(11),
        torch.randint(50, (11,)),
    )
    options = {"beta": beta, "temperature": 1.5, **variant}
    loss, _ = distillation_loss(
        hidden, head, teacher_hidden, teacher_head, weights, dict(chunk_tokens=4, **options), ids
    )
    logits = hidden.double() @ head.double().T, teacher_hidden.double() @ teacher_head.double().T
    dense = dense_divergence(*logits, ids, **options) @ weights.double()
    assert loss.item() == pytest.approx(dense.item(), rel=1e-4)
    found, expected = (torch.autograd.grad(value, (hidden, head)) for value in (loss, dense))
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("step", "expected"), [(1, 0.5), (31, 0.25), (61, 0), (99, 0)])
def test_rlsd_leans_on_the_teacher_less_and_less(step, expected):
    """The teacher is all but certain of the token, so its factor is at the bound of 1.2."""
    hidden, ours, theirs = torch.ones(1, 1), torch.zeros(5, 1), torch.tensor([[9.0], [0], [0], [0], [0]])
    loss, _ = loss_of(hidden, Head(ours), hidden, Head(theirs), torch.ones(1), step=step, routing="rlsd")
    assert loss.item() == pytest.approx((1 + 0.2 * expected) * log(5))


@pytest.mark.parametrize("beta", [0, 0.5, 1])
@on_both_devices
def test_nearly_equal_bfloat16_logits(beta, device):
    torch.manual_seed(0)
    head, hidden = (0.5 * torch.randn(32000, 64)).bfloat16(), torch.randn(16, 64).bfloat16()
    nudged = hidden.clone()
    nudged[:, 0] += 2**-7
    expected = dense_metrics(hidden.double() @ head.double().T, nudged.double() @ head.double().T, beta)["loss"].sum()
    inputs = (tensor.to(device) for tensor in (hidden, head, nudged, head, torch.ones(16)))
    assert 0 < expected < 2e-4
    assert distillation_loss(*inputs, {"beta": beta})[0].item() == pytest.approx(expected.item(), rel=0.01)


@pytest.mark.parametrize(("beta", "expected"), [(0, 2000), (0.5, log(2)), (1, 2000)])
def test_certain_and_opposed_models_stay_finite(beta, expected):
    loss, gradient, _ = divergence(torch.tensor([[1e3, -1e3, 0]]), torch.tensor([[-1e3, 1e3, 0]]), beta)
    assert loss.item() == pytest.approx(expected) and gradient.isfinite().all()


@pytest.fixture(scope="module")
def wide_head_models(tmp_path_factory):
    return make_models(checkpoints.llava_onevision(tmp_path_factory.mktemp("wide"), hidden=16, head=152000))


@pytest.mark.parametrize("routing", ["distil", "examples.jsd:jsd"])
def test_logits_exist_for_one_chunk_of_completion_tokens_and_no_mask_covers_the_row(wide_head_models, rows, routing):
    groups = make_groups(wide_head_models, rows, completions=((5, 6, 7, 8, 9), (10, 11, 12, 13, 14, 15)))[:3]
    row = pack([(group.student, group.completions) for group in groups])
    with ShapeLog() as seen:
        loss, _ = student_loss(wide_head_models, groups, {"loss.chunk_tokens": 10, "loss.routing": routing})
        loss.backward()
    beside_the_vocabulary = {size for shape in seen.shapes if 152000 in shape for size in shape} - {152000}
    assert beside_the_vocabulary == {16, 10, 3, 1}  # the heads, a full chunk, the last chunk, and a CPU's piece
    assert all(shape.count(len(row.ids)) < 2 for shape in seen.shapes)


@pytest.mark.parametrize("routing", ["distil", ["distil", "grpo", "kl"], "examples.jsd:jsd"], ids=str)
@pytest.mark.parametrize("student_rows", [53, 60], ids=["padded with zeros", "padded with its own rows"])
def test_the_padding_blocks_and_pieces_of_a_gpu_change_nothing(monkeypatch, routing, student_rows):
    torch.manual_seed(0)
    shapes = [(23, 8), (student_rows, 8), (student_rows,)]
    hidden, weight, bias = (torch.randn(shape, requires_grad=True) for shape in shapes)
    teacher = (torch.randn(23, 8), Head(torch.randn(51, 8)))
    weights = torch.rand(23)

    def results(chunk_tokens):
        head = Head(weight, bias, 0.5, 3.0)
        loss, stats = loss_of(hidden, head, *teacher, weights, routing=routing, chunk_tokens=chunk_tokens)
        return loss, stats.metrics, torch.autograd.grad(loss, (hidden, weight, bias))

    all_at_once = results(23)
    monkeypatch.setattr("opsd.objectives.logits._padding", lambda width, device: 5)
    monkeypatch.setattr("opsd.objectives.logits.block_tokens", lambda chunk_size, width, device: 4)
    monkeypatch.setattr("opsd.objectives.sizes._tokens_for_all_threads", lambda logits, width: 3)
    torch.testing.assert_close(results(10), all_at_once, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("beta", [0.01, 0.5, 0.99])
def test_a_tiny_divergence_between_sure_models_keeps_its_digits(beta):
    """Float32 rounds the likeliest ids' probabilities by more than the whole divergence."""
    torch.manual_seed(0)
    student = 8 * torch.randn(8, 2000)
    teacher = student + 1e-3 * torch.randn(8, 2000)
    expected = dense_divergence(student, teacher, None, beta).sum().item()
    assert expected < 1e-6
    assert divergence(student, teacher, beta).loss.sum().item() == pytest.approx(expected, rel=2e-3)


def test_a_plugin_may_squeeze_a_chunk_of_one_token():
    def likelihood(batch):
        return -batch.student_logits.log_softmax(-1).gather(1, batch.ids[:, None]).squeeze()

    hidden, head = torch.ones(3, 1), Head(torch.zeros(5, 1))
    loss, _ = loss_of(hidden, head, hidden, head, torch.ones(3), routing=likelihood, chunk_tokens=2)
    assert loss.item() == pytest.approx(3 * log(5))
