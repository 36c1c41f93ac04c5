import sys
from types import SimpleNamespace

import pytest
import torch
from torch.nn.functional import normalize

from opsd.models.layers import delta_rule as module
from opsd.models.layers.delta_rule import Heads, delta_rule, kernel_fault, why_no_kernels

HEADS = Heads(2, 8, 6)


def token_by_token(query, key, value, decay, beta, state):
    query, key = (normalize(each, dim=-1).repeat_interleave(2, dim=2) for each in (query, key))
    outputs = []
    for q, k, v, g, b in zip(*(each.unbind(1) for each in (query, key, value, decay, beta)), strict=True):
        state = state * g.exp()[..., None, None]
        state = state + torch.einsum("sh,shk,shv->shkv", b, k, v - torch.einsum("shk,shkv->shv", k, state))
        outputs.append(torch.einsum("shk,shkv->shv", q, state) / q.shape[-1] ** 0.5)
    return torch.stack(outputs, dim=1), state


def draw(tokens, fastest_decay=1):
    torch.manual_seed(tokens)
    query, key, value = torch.randn(3, tokens, 2, 8), torch.randn(3, tokens, 2, 8), torch.randn(3, tokens, 4, 6)
    decay, beta = -fastest_decay * torch.rand(3, tokens, 4) ** 4, torch.rand(3, tokens, 4)
    return [each.requires_grad_() for each in (query, key, value, decay, beta, torch.randn(3, 4, 8, 6))]


@pytest.mark.parametrize("fastest_decay", [0.1, 100])
@pytest.mark.parametrize("tokens", [1, 2, 63, 64, 65, 131])
def test_outputs_states_and_gradients_equal_the_definitions(tokens, fastest_decay):
    inputs = draw(tokens, fastest_decay)
    found, expected = (
        delta_rule(*inputs),
        [each.float() for each in token_by_token(*(each.double() for each in inputs))],
    )
    torch.testing.assert_close(list(found), expected, rtol=1e-5, atol=1e-5)
    directions = [torch.randn_like(each) for each in found]
    torch.testing.assert_close(
        *(torch.autograd.grad(each, inputs, directions) for each in (found, expected)), rtol=1e-4, atol=1e-4
    )


@pytest.mark.parametrize(
    ("device", "dtype", "installed", "fault", "reason"),
    [
        ("cuda", torch.bfloat16, True, "", ""),
        ("cuda", torch.bfloat16, True, "no backward", "failed its trial: no backward"),
        ("cuda", torch.bfloat16, False, "", "is not installed"),
        ("cuda", torch.float32, True, "", "need CUDA and bfloat16"),
        ("cpu", torch.bfloat16, True, "", "need CUDA and bfloat16"),
    ],
)
def test_kernels_are_used_only_where_they_pass_their_trial(monkeypatch, device, dtype, installed, fault, reason):
    monkeypatch.setattr(module, "is_flash_linear_attention_available", lambda: installed)
    monkeypatch.setattr(module, "kernel_fault", lambda *_: fault)
    found = why_no_kernels(torch.device(device), dtype, HEADS)
    assert found.endswith(reason) and bool(found) == bool(reason)


def raise_as_on_hopper(gradient):
    raise RuntimeError("Triton is too old for this GPU.\nInstall tilelang.")


@pytest.mark.parametrize(
    ("backward", "decoding_scale", "fault"),
    [
        (torch.clone, 1, ""),
        (raise_as_on_hopper, 1, "Triton is too old for this GPU"),
        (torch.neg, 1, "its gradient for the query is not torch's"),
        (torch.clone, torch.nan, "its decoded output is not torch's"),
    ],
    ids=["sound", "backward raises", "backward is wrong", "decoding is wrong"],
)
@torch.no_grad()  # as at the start of a run
def test_the_trial_runs_the_kernels_backwards_too(monkeypatch, backward, decoding_scale, fault):
    def kernel(query, key, value, *, g, beta, initial_state, **_):
        output, state = module._in_torch(query, key, value, g, beta, initial_state)
        if not output.requires_grad:
            return output * decoding_scale, state
        output.register_hook(backward)
        return output, state

    kernels = SimpleNamespace(chunk_gated_delta_rule=kernel, fused_recurrent_gated_delta_rule=kernel)
    monkeypatch.setitem(sys.modules, "fla.ops.gated_delta_rule", kernels)
    assert kernel_fault.__wrapped__(torch.device("cpu"), torch.bfloat16, HEADS) == fault


def test_only_decoding_takes_the_kernel_without_a_backward(monkeypatch):
    """The kernels need a GPU. Their stand-ins take the arguments of flash-linear-attention 0.6."""
    calls = []

    def stand_in(name):
        def kernel(q, k, v, *, g, beta, initial_state, output_final_state, use_qk_l2norm_in_kernel):
            calls.append(name)
            assert output_final_state and use_qk_l2norm_in_kernel
            return token_by_token(q[:, :, ::2], k[:, :, ::2], v, g, beta, initial_state)

        return kernel

    inputs = draw(1)
    expected = delta_rule(*inputs)
    kernels = SimpleNamespace(
        chunk_gated_delta_rule=stand_in("chunk"), fused_recurrent_gated_delta_rule=stand_in("step")
    )
    monkeypatch.setitem(sys.modules, "fla.ops.gated_delta_rule", kernels)
    monkeypatch.setattr(module, "why_no_kernels", lambda *_: "")
    for mode in (torch.enable_grad, torch.no_grad, torch.inference_mode):
        with mode():
            torch.testing.assert_close(delta_rule(*inputs), expected)
    assert calls == ["chunk", "chunk", "step"]
