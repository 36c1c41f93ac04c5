"""With the short suite's case, these have every pair of a teacher's kind, its device and the student's dtype."""

import pytest

from tests.support.checks.models.fake_devices import (
    SECOND_GPU,
    assert_a_forward_crosses_devices,
    assert_recurrent_layers_cross_devices,
)
from tests.support.parts import CPU


@pytest.mark.parametrize(
    ("separate", "teacher_device", "dtype"),
    [(True, CPU, "float32"), (False, SECOND_GPU, "float32"), (False, CPU, "bfloat16")],
    ids=str,
)
def test_a_forward_crosses_devices_and_reads_nothing_back(
    monkeypatch, rows, student, teacher, separate, teacher_device, dtype
):
    assert_a_forward_crosses_devices(monkeypatch, rows, student, teacher if separate else "self", teacher_device, dtype)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_recurrent_layers_cross_devices_and_read_nothing_back(monkeypatch, tmp_path, rows, dtype):
    assert_recurrent_layers_cross_devices(monkeypatch, tmp_path, rows, dtype)
