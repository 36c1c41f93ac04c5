"""Prompts of text that begin alike are read once as far as they agree, with the results of lone forwards."""

import random

import pytest
import torch

from opsd.batching.packing import pack
from opsd.batching.prefixes import SHORTEST_TEXT_PREFIX, shared_prefixes
from opsd.types import Prompt
from tests.support import checkpoints
from tests.support.gradients import assert_gradients_match
from tests.support.oracle import load_plain
from tests.support.parts import make_models


def prompt_of(ids):
    return Prompt(torch.tensor(ids), (), ())


def common_length(first, second):
    return max(length for length in range(len(first) + 1) if first[:length] == second[:length])


def test_each_prompt_shares_the_longest_prefix_with_the_prompt_that_feeds_its_end():
    rng = random.Random(0)
    for _ in range(50):
        # 256 and 1 sort one way as numbers and the other way as bytes.
        texts = [[3] * rng.choice([14, 15]) + rng.choices([1, 256], k=rng.randint(1, 5)) for _ in range(12)]
        prefixes = shared_prefixes(list(map(prompt_of, texts)), ())
        for number, (text, (length, owner)) in enumerate(zip(texts, prefixes, strict=True)):
            longest = max((common_length(text[:-1], earlier) for earlier in texts[:number]), default=0)
            assert length == (longest if longest >= SHORTEST_TEXT_PREFIX else 0)
            if length:
                assert texts[owner][:length] == text[:length]
                assert owner < number and prefixes[owner].length < length


def hybrid_model(folder):
    kinds = {"layer_types": ["linear_attention", "full_attention", "linear_attention"]}
    return checkpoints.qwen3_vl(folder, model_type="qwen3_5", text_changes=kinds)


@pytest.mark.parametrize("build", [checkpoints.text_model, hybrid_model])
def test_logits_and_gradients_equal_lone_forwards(tmp_path, build):
    """One prompt lies inside another, two are equal, and one branches off from a branch."""
    system = list(range(30, 50))
    texts = [[*system, 1, 2, 3, 4], [*system, 1, 2], [*system, 5, 6, 7], [*system, 5, 6, 8], [*system, 5, 6, 8], [9, 8]]
    completions = [[(5, 6, 7)], [(8,), (9, 10)], [(4, 3)], [(2, 2, 2), (3, 4, 5, 6)], [(7,)], [(6, 5)]]
    path = build(tmp_path)
    plain = load_plain(path)
    lone = []
    for text, group in zip(texts, completions, strict=True):
        lone += [plain(input_ids=torch.tensor([[*text, *ids]])).logits[0, len(text) - 1 : -1] for ids in group]
    expected = torch.cat(lone)
    expected.sin().sum().backward()
    gradients = {name: weight.grad for name, weight in plain.named_parameters() if weight.grad is not None}

    models = make_models(path)
    backbone = models.student.network
    prompts = list(map(prompt_of, texts))
    entries = list(zip(prompts, completions, strict=True))
    assert [segment.prompt for segment in pack(entries).segments] == [24, 1, 3, 1, 1, 2]
    for prefilled in (0, 2, 6):
        models.exported.zero_grad()
        cache = backbone.prefill(prompts[:prefilled]) if prefilled else None
        logits = backbone(packed=pack(entries, cache)) @ backbone.head.weight.T
        torch.testing.assert_close(logits.double(), expected.detach(), rtol=0, atol=1e-4)
        logits.sin().sum().backward()
        assert_gradients_match({name: models.exported.get_parameter(name).grad for name in gradients}, gradients)
