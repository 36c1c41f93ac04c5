"""Random use of a paged cache, beside attention that keeps each row's keys in a list."""

import random

import numpy as np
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
        request = Request(Prompt(torch.zeros(length), (), ()), [SampleState(0, [0]) for _ in range(count)])
        states = noise(2, 2, key_heads, length, dim)
        cache.add_prompts([request], [np.arange(length)], states)
        rows += [(sample, request) for sample in request.samples]
        history |= dict.fromkeys(request.samples, states)
        draw.shuffle(rows)
        steps = size + 1 if number == 1 else 2  # the first of these finds pages that are still empty
        samples = [sample for sample, _ in rows]
        cache.reserve(samples, np.array([sample.num_cached_tokens + steps for sample in samples]))
        attention.load(cache.pool, cache.layout(rows, steps), heads)
        for step in range(steps):
            attention.select_step(step)
            # These are views, whose rows lie further apart than their size.
            query = noise(len(rows) + padding, heads + 1, dim)[:, 1:]
            new = noise(len(rows) + padding, 2, 2, key_heads, dim)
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
