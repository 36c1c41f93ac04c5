from itertools import combinations
from statistics import fmean

import pytest

from opsd.evaluation.statistics import pass_at, wilson_interval


def test_statistics_against_published_and_counted_values():
    assert wilson_interval([True] * 81 + [False] * 182) == pytest.approx((0.2553, 0.3662), abs=1e-4)  # Newcombe 1998
    assert wilson_interval([False] * 20) == pytest.approx((0, 0.1611), abs=1e-4)
    group = [True, False, False, True, False, False]
    for k in range(1, 7):
        assert pass_at(k, [group]) == pytest.approx(fmean(map(any, combinations(group, k))))
