"""The plan's tensor memory against the measured peak. With `-rP`, this prints both."""

import pytest

from tests.support.checks.cluster.planned_peaks import SHORT_SUITE_WORKLOAD, WORKLOADS, assert_peak_is_as_planned


@pytest.mark.parametrize("name", [name for name in WORKLOADS if name != SHORT_SUITE_WORKLOAD])
def test_on_a_cpu(tmp_path, device, name):
    assert_peak_is_as_planned(tmp_path, device, name)
