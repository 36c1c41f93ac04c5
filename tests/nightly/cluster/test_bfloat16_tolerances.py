"""The tolerances of the GPU tests in bfloat16 pass rounding, and fail a fault."""

from functools import partial

import pytest

from opsd.objectives.student import Student
from tests.support.checks.cluster.bfloat16 import TENSOR_TOLERANCE, WHOLE_TOLERANCE, bfloat16_step, gradient_errors
from tests.support.ranks import train

SEVERAL_MICRO_BATCHES = {"train.max_tokens_per_micro_batch": 200}


@pytest.fixture(scope="module")
def bfloat16(base, tmp_path_factory):
    return bfloat16_step(base, tmp_path_factory.mktemp("bfloat16"))


def scale_micro_batches(factors):
    forward, remaining = Student.forward, iter(factors)

    def scaled(self, **inputs):
        loss, metrics = forward(self, **inputs)
        return loss * next(remaining), metrics

    Student.forward = scaled


@pytest.mark.parametrize(
    ("factors", "passes"),
    [([1] * 6, True), ([1.1] * 6, False), ([1, 1, 0, 1, 1, 1], False)],
    ids=["no fault", "a wrong scale", "a dropped micro-batch"],
)
def test_the_bfloat16_tolerances_tell_rounding_from_a_fault(tmp_path, bfloat16, factors, passes):
    result = train(tmp_path, bfloat16 | SEVERAL_MICRO_BATCHES, prepare=partial(scale_micro_batches, factors))
    whole, worst_tensor = gradient_errors(result.succeeded(), bfloat16)
    assert (whole < WHOLE_TOLERANCE, worst_tensor < TENSOR_TOLERANCE) == (passes, passes)
