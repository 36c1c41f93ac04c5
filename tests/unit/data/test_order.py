import random
from collections import Counter

from opsd.data.order import DataOrder, image_budget_at
from tests.support.parts import make_config


def drawn(settings, rows=10):
    order = DataOrder.from_config(make_config(settings), rows if isinstance(rows, list) else [rows])
    return [order.indices_at(step) for step in range(1, order.steps + 1)]


def test_each_epoch_is_a_new_permutation_and_the_last_step_is_short():
    steps = drawn({"train.epochs": 3, "train.prompts_per_step": 4})
    rows = [row for step in steps for row in step]
    epochs = [tuple(rows[start : start + 10]) for start in (0, 10, 20)]
    assert [len(step) for step in steps] == [4] * 7 + [2]
    assert all(sorted(epoch) == list(range(10)) for epoch in epochs) and len(set(epochs)) == 3


def test_the_order_follows_the_seed_or_the_file():
    assert drawn({"seed": 1}) == drawn({"seed": 1}) != drawn({"seed": 2})
    assert drawn({"data.shuffle": False, "train.steps": 2, "train.prompts_per_step": 4}, 3) == [
        [0, 1, 2, 0],
        [1, 2, 0, 1],
    ]


def test_a_blend_keeps_its_weights_and_gives_each_source_whole_epochs_however_it_is_cut_into_steps():
    rng = random.Random(0)
    for _ in range(30):
        sizes, weights = zip(
            *((rng.randint(1, 9), rng.uniform(0.05, 3)) for _ in range(rng.randint(1, 4))), strict=True
        )
        sources = {"data.train": [{"path": str(n), "weight": weight} for n, weight in enumerate(weights)]}
        (rows,) = drawn(sources | {"train.steps": 1, "train.prompts_per_step": 84}, list(sizes))
        cut = drawn(sources | {"train.steps": 12, "train.prompts_per_step": 7}, list(sizes))
        assert [row for step in cut for row in step] == rows
        for n, size in enumerate(sizes):
            own = [row - sum(sizes[:n]) for row in rows if 0 <= row - sum(sizes[:n]) < size]
            assert abs(len(own) - 84 * weights[n] / sum(weights)) < 1.5
            assert all(len(set(own[at : at + size])) == len(own[at : at + size]) for at in range(0, len(own), size))


def test_sources_without_weights_are_one_list():
    assert drawn({"data.train": ["a", "b"]}, [3, 7]) == drawn({}, 10)


def test_image_budgets_come_equally_often_in_a_seeded_order():
    def schedule(seed):
        config = make_config({"seed": seed, "data.image_token_budgets": [10, 20, 20, 40]})
        return [image_budget_at(step, config) for step in range(1, 41)]

    assert Counter(schedule(0)) == {10: 10, 20: 20, 40: 10}
    assert schedule(0) == schedule(0) != schedule(1) and schedule(0) != schedule(0)[:4] * 10
