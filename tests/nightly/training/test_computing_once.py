"""The savings of a step, in the layouts that the short suite leaves out."""

import pytest

from tests.support.checks.training import computing_once


@pytest.mark.parametrize(
    ("settings", "passes"),
    [({"train.gradient_accumulation_steps": 1, "train.zero_stage": 0}, 1), ({"train.zero_stage": 3}, 2)],
    ids=str,
)
def test_passes_over_the_prompts(tmp_path, base, settings, passes):
    computing_once.check_passes_over_the_prompts(tmp_path, base | settings, passes)


def test_under_zero_3_questions_about_one_image_share_it(tmp_path, base):
    computing_once.check_questions_about_one_image_share_it(tmp_path, base, ranks=2, stage=3)


def test_in_one_process_a_teachers_kept_prefixes_give_the_oracle(tmp_path, base):
    computing_once.check_a_teachers_kept_prefixes_give_the_oracle(tmp_path, base, ranks=1)


def test_under_zero_3_a_step_leaves_no_tensor_behind(tmp_path, base):
    computing_once.check_a_step_leaves_no_tensor_behind(tmp_path, base, stage=3, steps=21)


def test_a_teachers_kept_prefixes_give_the_oracle_when_rows_are_divided(tmp_path, base):
    computing_once.check_a_teachers_kept_prefixes_give_the_oracle(tmp_path, base, ranks=2)
