"""On a GPU, a model loads without the hub and computes what it does on a CPU."""

import pytest
import torch
from transformers.utils.import_utils import is_flash_linear_attention_available

from opsd.distributed import OffloadedStore, WeightStore
from opsd.holders import open_model
from opsd.models import choose_path_by_trial, load_into, stream_weights, streamed_units
from opsd.models.layers import delta_rule as delta_rules
from tests.support import checkpoints, quantized
from tests.support.families import BUILDERS, UNLIKE_LLAVA
from tests.support.oracle import load_plain
from tests.support.parts import CPU

pytestmark = pytest.mark.gpu

IDS = torch.arange(5, 25)[None]


@pytest.fixture(autouse=True)
def fetches_no_kernel(monkeypatch):
    asked = []
    monkeypatch.setattr("transformers.modeling_utils.kernelize", lambda model, **_: asked.append(model))
    monkeypatch.setattr("transformers.integrations.hub_kernels.get_kernel", lambda name, **_: asked.append(name))
    yield
    assert not asked


@pytest.mark.parametrize("name", ["llama", *UNLIKE_LLAVA])
@pytest.mark.parametrize("streamed", [False, True], ids=["whole", "streamed"])
@torch.no_grad()
def test_logits_are_the_oracles_and_bfloat16_passes_its_trial(tmp_path, device, name, streamed):
    folder = BUILDERS[name][0](tmp_path)
    pretrained = open_model("student", folder, {})
    store = OffloadedStore(device, [CPU]) if streamed else WeightStore(device)
    model, _ = load_into(store, pretrained, torch.float32)
    with stream_weights(streamed_units(pretrained.family, model), store):
        found = model(IDS.to(device), use_cache=False).logits
    torch.testing.assert_close(found.cpu().double(), load_plain(folder)(IDS, use_cache=False).logits, rtol=0, atol=1e-3)
    model, _ = load_into(store, pretrained, torch.bfloat16)
    with stream_weights(streamed_units(pretrained.family, model), store):
        assert choose_path_by_trial(pretrained, model).family.why_plain == pretrained.family.why_plain


@pytest.mark.parametrize("build", [quantized.fp8, quantized.mxfp4])
def test_a_quantized_checkpoint_is_dequantized_and_gets_gradients(tmp_path, device, build):
    folder, values = build(tmp_path)
    model = open_model("student", folder, {}).load_model(torch.bfloat16, device)
    quantized.assert_dequantized(model, values)
    model(IDS.to(device), labels=IDS.to(device)).loss.backward()
    assert all(model.get_parameter(name).grad.any() for name in values)


def test_experts_round_alike_with_and_without_gradient(tmp_path, device):
    folder = checkpoints.text_model(tmp_path, model_type="qwen3_moe")
    model = open_model("student", folder, {}).load_model(torch.bfloat16, device)
    mixture = model.model.layers[0].mlp
    states = torch.randn(1, 3, model.config.hidden_size).to(device, torch.bfloat16)
    with torch.no_grad():
        without_gradient = mixture(states)
    assert torch.equal(mixture(states), without_gradient)


def test_the_delta_rule_runs_backwards_whether_or_not_its_kernels_do(device):
    if not is_flash_linear_attention_available():
        pytest.skip("needs flash-linear-attention")
    query, key, value = torch.randn(3, 1, 100, 4, 128).to(device, torch.bfloat16)
    decay = -torch.rand(1, 100, 4).to(device)
    beta = torch.rand(1, 100, 4).to(device, torch.bfloat16)
    value = value.clone().requires_grad_()
    gradients = []
    for rule in (delta_rules.delta_rule, delta_rules._in_torch):
        output, _ = rule(query, key, value, decay, beta, None)
        gradients.append(torch.autograd.grad(output.float().square().sum(), value)[0].float())
    found, expected = gradients
    assert (found - expected).norm() < 0.05 * expected.norm()
