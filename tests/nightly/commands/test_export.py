"""`opsd export` of checkpoints that two ranks wrote."""

import pytest

from tests.support.checks.commands.export_command import check_an_earlier_checkpoint_exports_as_a_run_that_ended_there


@pytest.mark.parametrize(
    "layout",
    [{"student.freeze": []}, {"student.lora": {"r": 2}}, {"student.dtype": "bfloat16"}],
    ids=["full", "LoRA", "bfloat16"],
)
def test_an_earlier_zero_3_checkpoint_exports_as_a_run_that_ended_there(tmp_path, base, layout):
    check_an_earlier_checkpoint_exports_as_a_run_that_ended_there(tmp_path, base | layout, ranks=2)
