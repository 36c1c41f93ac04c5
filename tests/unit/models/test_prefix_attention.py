"""Each backend's merged attention and its gradients, against one masked softmax in float64."""

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

from opsd.models.layers import attention_kernels, prefix_attention
from opsd.models.layers.attention_kernels import Blockwise, CpuFlash, CudaFlash, Sequences, backend_for
from opsd.models.layers.prefix_attention import PrefixAttention
from tests.support.parts import ShapeLog

CASES = pytest.mark.parametrize(
    ("heads", "key_heads", "prefix", "lengths"),
    [(4, 2, 9, (5, 0, 1, 40)), (6, 1, 1, (1, 1, 1)), (2, 2, 300, (530,)), (4, 2, 7, (1,))],
)


def naive(query, keys, values, prefix_keys, prefix_values, lengths):
    keys, values = (
        torch.cat(pair, dim=2).repeat_interleave(query.shape[1] // keys.shape[1], dim=1)
        for pair in ((prefix_keys, keys), (prefix_values, values))
    )
    own = torch.block_diag(*(torch.ones(length, length).tril() for length in lengths))
    visible = torch.cat([torch.ones(len(own), prefix_keys.shape[2]), own], dim=1).bool()
    return (query @ keys.mT * 0.3).masked_fill(~visible, -torch.inf).softmax(-1) @ values


def merged(query, keys, values, prefix_keys, prefix_values, lengths):
    return PrefixAttention(prefix_keys.shape[2], lengths)(query, (keys, values), (prefix_keys, prefix_values), 0.3)


def assert_matches(heads, key_heads, prefix, lengths, device, dtype, tolerance, dim=16):
    torch.manual_seed(0)
    shapes = [(sum(lengths), heads)] * 2 + [(sum(lengths), key_heads)] * 2 + [(prefix, key_heads)] * 2
    slope, *given = (torch.randn(1, *shape, dim).transpose(1, 2).to(dtype) for shape in shapes)  # as a layer has them
    results = []
    for attend, where in ((merged, (device, dtype)), (naive, ("cpu", torch.float64))):
        inputs = [each.to(*where).requires_grad_() for each in given]
        output = attend(*inputs, lengths)
        results.append([output, *torch.autograd.grad(output, inputs, slope.to(*where))])
    for found, expected in zip(*results, strict=True):
        assert found.dtype == dtype and (found.cpu() - expected).norm() <= tolerance * expected.norm()


class FlashOnTheCpu(TorchDispatchMode):
    """Does what FlashAttention's variable-length kernels document, and insists on the layouts that they take."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        name = function.overloadpacket.__name__
        if not name.startswith("_flash_attention"):
            return function(*args, **kwargs or {})
        given = dict(zip((each.name for each in function._schema.arguments), args, strict=False))
        starts = [given[f"cum_seq_{side}"] for side in "qk"]
        assert all(each.dtype == torch.int32 and each.diff().min() > 0 for each in starts) and not given["dropout_p"]
        assert given["max_q"] >= max(2, starts[0].diff().max()) and given["max_k"] >= starts[1].diff().max()
        sequences = Sequences(*(tuple(each.diff().tolist()) for each in starts), given["is_causal"])
        states = [each for each in args[:5] if each.ndim == 3]
        assert all(each.is_contiguous() for each in states)
        states = [each.transpose(0, 1)[None] for each in states]
        if name.endswith("forward"):
            out, lse = Blockwise().forward(*states, sequences, kwargs["scale"])
            return out[0].transpose(0, 1), lse[0], *[torch.empty(0)] * 3
        assert given["logsumexp"].is_contiguous()
        gradients = Blockwise().backward(*states, given["logsumexp"][None], sequences, kwargs["scale"])
        return tuple(each[0].transpose(0, 1) for each in gradients)


@CASES
@pytest.mark.parametrize("backend", [CpuFlash, Blockwise, CudaFlash])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-13), (torch.bfloat16, 2e-2)], ids=str)
def test_each_backend_matches_a_masked_softmax(
    monkeypatch, backend, dtype, tolerance, heads, key_heads, prefix, lengths
):
    monkeypatch.setattr(prefix_attention, "backend_for", lambda _: backend())
    monkeypatch.setattr(attention_kernels, "_SCORES_AT_ONCE", 500 * prefix)  # each long completion takes several blocks
    with FlashOnTheCpu():
        assert_matches(heads, key_heads, prefix, lengths, "cpu", dtype, tolerance)


@pytest.mark.gpu
@CASES
@pytest.mark.parametrize(("dtype", "dim"), [(torch.float32, 16), (torch.bfloat16, 64), (torch.bfloat16, 128)], ids=str)
def test_the_devices_own_backend_matches_a_masked_softmax(device, dtype, dim, heads, key_heads, prefix, lengths):
    expected = CpuFlash if device.type == "cpu" else Blockwise if dtype == torch.float32 else CudaFlash
    assert isinstance(backend_for(torch.zeros(dim, device=device, dtype=dtype)), expected)
    assert_matches(heads, key_heads, prefix, lengths, device, dtype, 1e-5 if dtype == torch.float32 else 3e-2, dim)


def test_the_cuda_calls_fit_torchs_own_description_of_the_kernels():
    sequences = Sequences((3, 4), (3, 4), causal=True)
    with FakeTensorMode(allow_non_fake_inputs=True):
        query, keys = (torch.empty(1, heads, 7, 64, dtype=torch.bfloat16, device="meta") for heads in (4, 2))
        out, lse = CudaFlash().forward(query, keys, keys, sequences, 1.0)
        gradients = CudaFlash().backward(out, query, keys, keys, out, lse, sequences, 1.0)
    assert [each.shape for each in (out, lse, *gradients)] == [query.shape, (1, 4, 7), query.shape, *[keys.shape] * 2]


def test_no_tensor_grows_with_the_square_of_a_completion():
    inputs = [torch.randn(1, 2, tokens, 8, requires_grad=True) for tokens in (3000, 3000, 3000, 50, 50)]
    with ShapeLog() as seen:
        merged(*inputs, (1000, 2000)).sum().backward()
    assert max(torch.Size(shape).numel() for shape in seen.shapes) == inputs[0].numel()
