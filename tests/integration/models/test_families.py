"""Every family against the float64 reference, with text, image, multi-image and video rows mixed as it allows."""

import pytest

from tests.support import checkpoints
from tests.support.files import write_rows
from tests.support.gradients import REVEALING_STEP, assert_step_matches
from tests.support.oracle import reference_step
from tests.support.ranks import train


@pytest.mark.parametrize(("ranks", "stage", "trained_tower"), [(1, 0, False), (2, 2, False), (2, 3, True)])
def test_a_step_matches_the_reference(tmp_path, base, family, ranks, stage, trained_tower):
    settings = {"student.model": family.student, "teacher.model": family.teacher, "data.train": family.rows}
    settings |= {"train.zero_stage": stage, "train.max_tokens_per_micro_batch": 16384 if ranks == 1 else 150}
    if trained_tower:
        settings |= {"student.freeze": [], "train.activation_checkpointing": True}
    result = train(tmp_path, base | REVEALING_STEP | settings, ranks).succeeded()
    if not hasattr(family, "reference"):
        family.rollouts = result.rollouts
        family.reference = reference_step(family.student, family.teacher, family.rows, result.rollouts)
    assert result.rollouts == family.rollouts
    assert_step_matches(result, family.student, family.reference, frozen=() if trained_tower else family.tower)


@pytest.mark.parametrize(("build", "kind"), [(checkpoints.text_model, "image"), (checkpoints.internvl, "video")])
def test_media_that_a_family_does_not_take(tmp_path, rows, build, kind):
    row = {"prompt": "?", "images": [], f"{kind}s": [rows.replace("rows.jsonl", "0.png")]}
    settings = {"student.model": build(tmp_path / "model"), "data.train": write_rows(tmp_path / "rows.jsonl", [row])}
    train(tmp_path, settings).refused("rows.jsonl, line 1", f"takes no {kind}s")
