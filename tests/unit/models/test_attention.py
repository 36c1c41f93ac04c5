"""Attention over packed sequences and its gradients, against one masked softmax in float64."""

import random
from contextlib import nullcontext

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from opsd.batching.packing import pack
from opsd.models.layers import attention_kernels, attention_plan, cuda_attention, gathered_attention
from opsd.models.layers.attention import PackedAttention
from opsd.models.layers.attention_backends import backend_for, first_that_works
from opsd.models.layers.attention_kernels import Blockwise, CpuFlash, Sequences
from opsd.models.layers.attention_plan import prompt_rows
from opsd.models.layers.cuda_attention import CudaEfficient, CudaFlash
from opsd.types import PrefixCache, Prompt, Segment
from tests.support import checkpoints
from tests.support.cuda_attention import CudaKernelsOnTheCpu
from tests.support.parts import ShapeLog, make_models

SCALE = 0.3
LAST_LAYER = 1

# The segments of a prefill, and those of the sequence that follows it.
LAYOUTS = {
    "one token": ((), (Segment(1, ()),)),
    "one sample each": ((), (Segment(9, (5,)), Segment(140, (0,)), Segment(3, (200,)))),
    "short groups": ((), (Segment(9, (5, 0, 1, 40)), Segment(4, (1, 1), 7, 0))),
    "long groups": ((), (Segment(700, (3, 130, 1, 9)), Segment(6, (2,)), Segment(5, (4, 3), 690, 0))),
    "after a prefill": (
        (Segment(600, ()), Segment(20, ()), Segment(3, (), 18, 1)),
        (Segment(1, (7, 1), 599, 0), Segment(1, (30,), 20, 2), Segment(8, (2, 2))),
    ),
}


def visible_tokens(cached_segments, segments):
    """Return the mask of the sequence's tokens over all keys, and the tokens that the last layer need not compute."""
    histories = []  # for each token, all that it sees
    prompts = []
    unread = []
    for segment in (*cached_segments, *segments):
        prompt = prompts[segment.prefix_owner][: segment.prefix_length] if segment.prefix_length else []
        for place in range(segment.prompt):
            prompt = [*prompt, len(histories)]
            histories.append(prompt)
            unread.append(place < segment.prompt - 1)
        prompts.append(prompt)
        for length in segment.completions:
            history = prompt
            for _ in range(length):
                history = [*history, len(histories)]
                histories.append(history)
                unread.append(False)
    mask = torch.zeros(len(histories), len(histories), dtype=torch.bool)
    for token, history in enumerate(histories):
        mask[token, history] = True
    cached = sum(segment.prompt for segment in cached_segments)
    return mask[cached:], torch.tensor(unread[cached:])


def naive(layout, layer, query, keys, values):
    mask, unread = visible_tokens(*layout)
    keys, values = (states.repeat_interleave(query.shape[1] // keys.shape[1], dim=1) for states in (keys, values))
    output = (query @ keys.mT * SCALE).masked_fill(~mask, -torch.inf).softmax(-1) @ values
    return (output.masked_fill(unread[:, None], 0) if layer == LAST_LAYER else output).transpose(1, 2)


def packed(layout, layer, query, keys, values):
    cached_segments, segments = layout
    lengths = [keys.shape[2] - query.shape[2], query.shape[2]]
    cached_states, states = zip(keys.split(lengths, dim=2), values.split(lengths, dim=2), strict=True)
    cache = None
    if cached_segments:
        cache = PrefixCache((None,) * len(cached_segments), prompt_rows(cached_segments), {layer: cached_states}, {})
    return PackedAttention(segments, LAST_LAYER, cache)(layer, query, *states, SCALE)


def assert_matches(layout, device, dtype, tolerance, dim=16, heads=4, key_heads=2):
    tokens, rows = visible_tokens(*layout)[0].shape
    generator = torch.Generator().manual_seed(0)
    shapes = (tokens, heads), (tokens, heads), (rows, key_heads), (rows, key_heads)
    slope, *given = (torch.randn(1, *shape, dim, generator=generator).to(dtype) for shape in shapes)
    for layer in (0, LAST_LAYER):
        results = []
        for attend, where in ((packed, (device, dtype)), (naive, ("cpu", torch.float64))):
            inputs = [states.to(*where).transpose(1, 2).requires_grad_() for states in given]  # as a layer has them
            output = attend(layout, layer, *inputs)
            results.append([output, *torch.autograd.grad(output, inputs, slope.to(*where))])
        for found, expected in zip(*results, strict=True):
            # A query with one key has no gradient, so the error is also measured against the values' size of 1.
            assert found.dtype == dtype and (found.cpu() - expected).norm() <= tolerance * max(expected.norm(), 1)


def random_layout(rng):
    lengths = []
    layout = [], []
    cached = rng.choice([0, 0, 1, 3])
    for number in range(cached + rng.randint(1, 5)):
        owner = rng.randrange(number) if number else 0
        prefix = rng.randint(0, lengths[owner]) if number and rng.random() < 0.7 else 0
        completions = [rng.choice([0, 1, 2, 7]) for _ in range(rng.randint(0, 4) if number >= cached else 0)]
        segment = Segment(rng.choice([1, 2, 9]), tuple(completions), prefix, owner)
        layout[number >= cached].append(segment)
        lengths.append(prefix + segment.prompt)
    return layout


@pytest.mark.parametrize("backend", [CpuFlash, Blockwise, CudaFlash, CudaEfficient])
def test_each_backend_matches_a_masked_softmax_on_random_packings(monkeypatch, backend):
    monkeypatch.setattr(gathered_attention, "backend_for", lambda _: backend())
    monkeypatch.setattr(attention_plan, "LONG_PREFIX", 6)
    monkeypatch.setattr(attention_plan, "CHEAP_COPY_ROWS", 8)
    monkeypatch.setattr(attention_kernels, "_SCORES_AT_ONCE", 200)  # a stretch takes several blocks
    monkeypatch.setattr(cuda_attention, "_MOST_PADDED_QUERIES", 30)
    rng = random.Random(0)
    with CudaKernelsOnTheCpu():
        for _ in range(60 if backend is CpuFlash else 8):
            assert_matches(random_layout(rng), "cpu", torch.float64, 1e-13, key_heads=rng.choice([1, 2, 4]))


@pytest.mark.parametrize("layout", ["long groups", "after a prefill"])
def test_bfloat16_is_near_a_masked_softmax(layout):
    assert_matches(LAYOUTS[layout], "cpu", torch.bfloat16, 2e-2)


@pytest.mark.gpu
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("dtype", "dim"), [(torch.float32, 16), (torch.bfloat16, 64), (torch.bfloat16, 128)], ids=str)
def test_the_devices_own_backend_matches_a_masked_softmax(device, dtype, dim, layout):
    expected = CpuFlash if device.type == "cpu" else CudaEfficient if dtype == torch.float32 else CudaFlash
    assert isinstance(backend_for(torch.zeros(dim, device=device, dtype=dtype)), expected)
    assert_matches(LAYOUTS[layout], device, dtype, 1e-5 if dtype == torch.float32 else 3e-2, dim)


@pytest.mark.gpu
@pytest.mark.parametrize("layout", ["long groups", "after a prefill"])
def test_the_kernel_that_stands_in_for_flash_attention_matches_a_masked_softmax(monkeypatch, device, layout):
    monkeypatch.setattr(gathered_attention, "backend_for", lambda _: CudaEfficient())
    with CudaKernelsOnTheCpu() if device.type == "cpu" else nullcontext():
        assert_matches(LAYOUTS[layout], device, torch.bfloat16, 3e-2, 128)


def test_the_flash_calls_fit_torchs_own_description_of_the_kernels():
    sequences = Sequences((3, 4), (3, 6), causal=True)
    with FakeTensorMode(allow_non_fake_inputs=True):
        query = torch.empty(1, 4, 7, 64, dtype=torch.bfloat16, device="meta")
        keys = torch.empty(1, 2, 9, 64, dtype=torch.bfloat16, device="meta")
        out, lse = CudaFlash().forward(query, keys, keys, sequences, 1.0)
        gradients = CudaFlash().backward(out, query, keys, keys, out, lse, sequences, 1.0)
    shapes = [tensor.shape for tensor in (out, lse, *gradients)]
    assert shapes == [query.shape, (1, 4, 7), query.shape, keys.shape, keys.shape]


class MaskedAtTheTopLeft(Blockwise):
    def _scores(self, q, k, causal, scale):
        for block, scores in super()._scores(q, k, False, scale):
            yield block, scores + torch.full(scores.shape[-2:], -torch.inf).triu(1) if causal else scores


class WithoutGradientForKeys(Blockwise):
    def backward(self, *arguments):
        for_queries, for_keys, for_values = super().backward(*arguments)
        return for_queries, 0 * for_keys, for_values


@pytest.mark.parametrize(
    ("backend", "problem"),
    [(MaskedAtTheTopLeft, "not torch's"), (WithoutGradientForKeys, "not torch's"), (CudaFlash, "Could not run")],
)
def test_a_kernel_that_fails_its_trial_gives_way_to_plain_torch(caplog, backend, problem):
    assert type(first_that_works.__wrapped__((backend,), torch.device("cpu"), torch.float32, 16)) is Blockwise
    assert "Attention goes on in plain torch" in caplog.text and problem in caplog.text


def test_the_next_kernel_is_tried_before_plain_torch(caplog):
    kinds = (MaskedAtTheTopLeft, CudaEfficient)
    with CudaKernelsOnTheCpu():
        backend = first_that_works.__wrapped__(kinds, torch.device("cpu"), torch.bfloat16, 64)
    assert type(backend) is CudaEfficient
    assert caplog.messages == [
        "Attention goes on with a slower kernel. The fastest failed a trial: its result is not torch's"
    ]


def test_a_right_kernel_passes_its_trial_in_bfloat16(caplog):
    backend = first_that_works.__wrapped__((CpuFlash, Blockwise), torch.device("cpu"), torch.bfloat16, 64)
    assert type(backend) is CpuFlash
    assert not caplog.text


@pytest.fixture
def backend_calls(monkeypatch):
    """The name and the stretches of each call of the CPU's backend."""
    calls = []

    def counted(method):
        def call(*arguments):
            calls.append((method.__name__, arguments[-2]))
            return method(*arguments)

        return call

    monkeypatch.setattr(CpuFlash, "forward", counted(CpuFlash.forward))
    monkeypatch.setattr(CpuFlash, "backward", counted(CpuFlash.backward))
    return calls


@pytest.mark.parametrize("samples", [1, 4])
def test_a_pass_over_64_short_prompts_calls_the_backend_once_a_layer(tmp_path, backend_calls, samples):
    backbone = make_models(checkpoints.text_model(tmp_path)).student.network
    layers = len(backbone.decoder.layers)
    prompts = [Prompt(torch.tensor([7] * 20 + [10 + number] * (1 + number % 9)), (), ()) for number in range(64)]
    entries = [(prompt, [(5, 6, 7)] * samples) for prompt in prompts]

    backend_calls.clear()
    backbone(packed=pack(entries)).sum().backward()
    assert [name for name, _ in backend_calls] == ["forward"] * layers + ["backward"] * layers

    backend_calls.clear()
    backbone(packed=pack(entries, backbone.prefill(prompts))).sum().backward()
    # Of the prefill's last layer, only the keys and values are read.
    assert [name for name, _ in backend_calls] == ["forward"] * 2 * layers + ["backward"] * (2 * layers - 1)


def test_long_prompts_are_not_copied_for_their_readers_and_take_one_more_call_in_all(backend_calls):
    segments = [Segment(1000, (3,) * 8), Segment(1000, (3,) * 8), Segment(10, (3,), 900, 0), Segment(20, (3,), 900, 0)]
    states = torch.randn(1, 1, 2084, 8)
    PackedAttention(segments, LAST_LAYER)(0, states, states, states, SCALE)
    (_, causal), (_, shared) = backend_calls
    assert causal.keys == causal.queries
    assert (shared.queries, shared.keys) == ((24, 24, 36), (1000, 1000, 900))


def test_no_mask_is_built_and_no_copy_of_the_keys_is_kept():
    inputs = [torch.randn(1, 2, 3050, 8, requires_grad=True) for _ in range(3)]
    kept = []
    with ShapeLog() as seen, torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x.shape) or x, lambda x: x):
        PackedAttention([Segment(50, (1000, 2000))], LAST_LAYER)(0, *inputs, SCALE).sum().backward()
    assert max(torch.Size(shape).numel() for shape in seen.shapes) == 2 * (3050 + 50) * 8
    assert {shape[2] for shape in kept} == {3050}
