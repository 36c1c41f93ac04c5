from itertools import combinations
from statistics import fmean

import pytest

from opsd.evaluation.accuracy import pass_at


def test_pass_at_k_against_counted_values():
    group = [True, False, False, True, False, False]
    for k in range(1, 7):
        assert pass_at(k, [group]) == pytest.approx(fmean(map(any, combinations(group, k))))
