import numpy as np
import pytest

from opsd.data.held_out import choose_held_out
from opsd.errors import UserError


def test_no_key_is_on_both_sides_and_every_held_out_example_has_an_answer():
    rng = np.random.default_rng(0)
    for seed in range(50):
        links = np.stack([rng.integers(0, 200, 250), rng.integers(0, 250, 250)], axis=1)
        answered = rng.random(200) < 0.95
        chosen = choose_held_out(answered, links, 0.2, seed)
        sides = [set(links[chosen[links[:, 0]] == side, 1]) for side in (True, False)]
        assert not sides[0] & sides[1] and answered[chosen].all() and chosen.sum() == 40
        assert np.array_equal(chosen, choose_held_out(answered, links, 0.2, seed))
        assert not np.array_equal(chosen, choose_held_out(answered, links, 0.2, seed + 1))


def test_an_image_with_most_of_the_rows_stays_in_training():
    links = np.array([[n, n >= 17] for n in range(20)])
    assert all(choose_held_out(np.ones(20, bool), links, 0.05, seed).sum() == 3 for seed in range(9))
    with pytest.raises(UserError, match="cannot be held out"):
        choose_held_out(np.ones(17, bool), links[:17], 0.5, 0)


def test_examples_without_answers_are_held_out_where_none_has_one():
    links = np.array([[n, n] for n in range(20)])
    chosen = choose_held_out(np.zeros(20, bool), links, 0.25, 0)
    assert chosen.sum() == 5 and np.array_equal(chosen, choose_held_out(np.ones(20, bool), links, 0.25, 0))
