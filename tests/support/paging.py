"""Random use of a paged cache, beside attention that keeps each row's keys in a list.

As a script, it does the same to the Triton kernels in Triton's interpreter, or compiles them for a GPU.
"""

import random
import sys

import torch

from opsd.rollout.native.kv_cache import KVCache
from opsd.rollout.requests import Request, SampleState
from opsd.types import Prompt

# Query heads, key heads and their width. Five readers with seven heads each fill more than two tiles of queries.
SHAPES = [(4, 2, 16), (14, 2, 24), (3, 3, 8)]


def assert_attends_as_a_list_does(attention, shape, device, dtype, rounds=6, padding=0):
    (heads, key_heads, dim), size, draw = shape, attention.page_size, random.Random(0)
    generator = torch.Generator().manual_seed(0)

    def noise(*sizes):
        return torch.randn(*sizes, generator=generator).to(device, dtype)

    cache = KVCache(torch.full((2, 2, 90, key_heads, size, dim), torch.nan, dtype=attention.dtype, device=device))
    rows, history = [], {}  # each sample's [layers, key or value, heads, tokens, dim]
    for number in range(rounds):
        length, count = (17 * size + 1, 5) if number == 0 else (draw.choice([1, size, size + 3]), draw.randint(1, 3))
        request = Request(Prompt(torch.zeros(length), (), ()), [SampleState(None, [0]) for _ in range(count)])
        cache.add_prompt(request, states := noise(2, 2, key_heads, length, dim))
        rows += [(sample, request) for sample in request.samples]
        history |= dict.fromkeys(request.samples, states)
        draw.shuffle(rows)
        steps = size + 1 if number == 1 else 2  # the first of these finds pages that are still empty
        for sample, _ in rows:
            cache.reserve(sample, sample.cached + steps)
        attention.load(cache.pool, cache.layout(rows, steps), heads)
        for step in range(steps):
            attention.go_to(step)
            query, new = noise(len(rows) + padding, heads, dim), noise(len(rows) + padding, 2, 2, key_heads, dim)
            found = attention(1, query, new[:, 1, 0], new[:, 1, 1], 0.3)
            for row, (sample, _) in enumerate(rows):
                sample.ids.append(0)
                history[sample] = torch.cat([history[sample], new[row, ..., None, :]], dim=3)
                keys, values = history[sample][1].double().repeat_interleave(heads // key_heads, dim=1)
                expected = (query[row, :, None].double() @ keys.mT * 0.3).softmax(-1) @ values
                tolerance = 1e-5 if dtype == torch.float32 else 2e-2
                torch.testing.assert_close(found[row].double(), expected[:, 0], rtol=tolerance, atol=tolerance)
            assert not found[len(rows) :].any()
        for sample, request in [rows.pop() for _ in range(len(rows) * 2 // 3)]:
            cache.drop_sample(sample)
            if all(request is not other for _, other in rows) and request.samples:
                cache.drop_prompt(request)
                request.samples = []


def interpret(model, rows):
    from dataclasses import replace

    from opsd.config import RolloutSettings
    from opsd.rollout.native import triton_attention
    from opsd.rollout.native.backends import agrees_with_torch
    from opsd.rollout.native.runner import ModelRunner
    from tests.support.graphs import CountedGraphs
    from tests.support.parts import CPU, make_groups, make_models

    triton_attention._PROGRAMS = 6
    attention = triton_attention.TritonPagedAttention(CPU, torch.float32, page_size=16)
    for shape in SHAPES:
        assert_attends_as_a_list_does(attention, shape, CPU, torch.float32, 3 if shape == SHAPES[2] else 1, padding=1)

    # One recording serves two rollouts, each with a pool of its own.
    models = make_models(model)
    plain, graphs = models.rollout_engine, CountedGraphs(CPU)
    recorded, prompts = replace(plain, burst=2), [group.student for group in make_groups(models, rows)]
    vars(recorded)["runner"] = ModelRunner(plain.backbone, attention, graphs)
    assert agrees_with_torch(attention, plain.backbone)
    for own in (prompts[:1], prompts[1:3]):
        arguments = own, [[0, 1]] * len(own), RolloutSettings(max_new_tokens=4, min_new_tokens=4)
        assert recorded.sample(*arguments) == plain.sample(*arguments)
    assert (graphs.recordings, graphs.replays) == (1, 5)


def compile_for_hopper():
    import triton
    from triton.backends.compiler import GPUTarget

    from opsd.rollout.native.triton_attention import attend, merge, store

    for dtype, heads, key_heads, dim in (("bf16", 16, 8, 128), ("bf16", 8, 2, 256), ("fp32", 4, 2, 8)):
        sizes = {"HEADS": heads, "KEY_HEADS": key_heads, "PAGE": 64, "DIM": dim, "WIDTH": max(16, dim)}
        types = {"directory": "*i64", "layer": "i32", "scale": "fp32"} | dict.fromkeys(sizes, "constexpr")
        for kernel in (store, attend, merge):
            signature = {name: types.get(name, f"*{dtype}") for name in kernel.arg_names}
            source = triton.compiler.ASTSource(kernel, signature, {k: v for k, v in sizes.items() if k in signature})
            built = triton.compile(source, GPUTarget("cuda", 90, 32), {"num_stages": 1})
            assert built.asm["cubin"] and built.metadata.shared < 99 * 1024  # the least that a GPU since Ampere has
            if kernel is attend and dtype == "bf16":
                assert "mma" in built.asm["ptx"] and "ld.global.v4" in built.asm["ptx"], "tensor cores and wide loads"


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
