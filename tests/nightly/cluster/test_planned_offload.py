"""The plan's formulas for an offloaded optimizer, at the stages and in the types that the short suite leaves out."""

import pytest

from tests.support.checks.cluster.planned_offload import assert_offload_is_as_planned


@pytest.mark.parametrize(("stage", "dtype"), [(1, "bfloat16"), (1, "float32"), (2, "float32"), (3, "bfloat16")])
def test_the_plan_has_what_deepspeed_keeps_and_what_a_step_adds(tmp_path, stage, dtype):
    assert_offload_is_as_planned(tmp_path, stage, dtype)
