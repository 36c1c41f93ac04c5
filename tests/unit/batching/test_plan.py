import random
from collections import Counter

import pytest
import torch

from opsd.batching.plan import balance, micro_batches_needed, plan_micro_batches
from opsd.config.training import TrainSettings
from opsd.types import Prompt
from tests.support.parts import completion_ids, make_group, teacher_prompt_of


def group(name, prompt, completions, teacher=1):
    prompts = (Prompt(torch.zeros(length, dtype=torch.long), (), ()) for length in (prompt, teacher))
    return make_group(name, *prompts, [(index,) * length for index, length in enumerate(completions)])


def random_groups(rng):
    return [
        group(name, rng.randint(1, 90), [rng.randint(1, 30) for _ in range(rng.randint(1, 5))], rng.randint(1, 90))
        for name in range(rng.randint(0, 10))
    ]


def samples(groups):
    counts = Counter()
    for piece in groups:
        counts.update((piece.example, piece.student, teacher_prompt_of(piece), ids) for ids in completion_ids(piece))
    return counts


def plan(groups, extra=0, **settings):
    count = micro_batches_needed(groups, TrainSettings(**settings)) + extra
    batches = plan_micro_batches(groups, TrainSettings(**settings), count)
    assert len(batches) == count
    assert samples(piece for batch in batches for piece in batch) == samples(groups)
    return batches


def test_a_budget_holds_unless_one_sample_is_over_it():
    rng = random.Random(0)
    for _ in range(300):
        groups, budget = random_groups(rng), rng.randint(1, 300)
        batches = plan(groups, extra=rng.randint(0, 3), max_tokens_per_micro_batch=budget)
        for batch in batches:
            assert sum(piece.tokens for piece in batch) <= budget or samples(batch).total() == 1
        pieces = Counter(piece.example for batch in batches for piece in batch)
        assert all(pieces[each.example] == 1 for each in groups if each.tokens <= budget)


def test_a_fixed_count_leaves_none_empty_and_splits_no_more_than_it_must():
    rng = random.Random(0)
    for _ in range(300):
        groups, count = random_groups(rng), rng.randint(1, 12)
        batches = plan(groups, gradient_accumulation_steps=count)
        assert len(batches) == min(count, samples(groups).total()) and all(batches)
        assert sum(map(len, batches)) == max(len(groups), len(batches))


def test_a_rank_with_less_work_spreads_it_before_it_runs_a_dummy():
    groups = [group(name, 10, [5]) for name in range(3)]
    assert [len(batch) for batch in plan(groups, extra=3)] == [1, 1, 1, 0]


@pytest.mark.parametrize("bins", [2, 4])
def test_shares_differ_by_at_most_one_item(bins):
    rng = random.Random(0)
    for _ in range(100):
        costs = [rng.randint(1, 5000) for _ in range(10)]
        shares = balance(costs, int, bins)
        assert sorted(cost for share in shares for cost in share) == sorted(costs)
        assert max(map(sum, shares)) - min(map(sum, shares)) <= min(max(shares, key=sum))
