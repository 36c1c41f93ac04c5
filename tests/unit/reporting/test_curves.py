import random

from opsd.reporting.page.curves import round_ticks


def test_ticks_are_few_and_cover_the_values():
    rng = random.Random(0)
    for _ in range(500):
        scale = 10 ** rng.uniform(-12, 9)
        low, high = -scale * rng.choice((0, rng.random())), scale * rng.choice((0, rng.random()))
        ticks = round_ticks(low, high)
        assert 2 <= len(ticks) <= 7 and ticks[0] <= low <= high <= ticks[-1]
