from opsd.data.order import DataOrder
from tests.support.parts import make_config


def drawn(settings, rows=10):
    order = DataOrder.from_config(make_config(settings), rows)
    return [order.rows_of(step) for step in range(1, order.steps + 1)]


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
