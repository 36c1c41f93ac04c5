"""The plan's formulas for an offloaded optimizer, against what DeepSpeed allocates."""

from tests.support.checks.cluster.planned_offload import assert_offload_is_as_planned


def test_the_plan_has_what_deepspeed_keeps_and_what_a_step_adds(tmp_path):
    assert_offload_is_as_planned(tmp_path, stage=2, dtype="bfloat16")
