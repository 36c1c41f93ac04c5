"""Every family against the float64 reference, with text, image, multi-image and video rows mixed as it allows."""

import pytest

from opsd.models.families import FAMILIES
from tests.support import checkpoints
from tests.support.checkpoints import MANY_STOP_IDS
from tests.support.families import BUILDERS
from tests.support.files import read_rows, write_rows, write_rows_for
from tests.support.gradients import REVEALING_STEP, assert_step_matches
from tests.support.oracle import reference_step
from tests.support.ranks import train


@pytest.mark.parametrize(("ranks", "stage", "trained_tower"), [(1, 0, False), (2, 2, False), (2, 3, True)])
def test_a_step_matches_the_reference(tmp_path, base, family, ranks, stage, trained_tower):
    settings = {"student.model": family.student, "teacher.model": family.teacher, "data.train": family.rows}
    settings |= {"train.zero_stage": stage, "train.max_tokens_per_micro_batch": 16384 if ranks == 1 else 150}
    settings |= {"train.activation_checkpointing": ranks > 1} | ({"student.freeze": []} if trained_tower else {})
    result = train(tmp_path, base | REVEALING_STEP | settings, ranks).succeeded()
    if not hasattr(family, "reference"):
        family.rollouts = result.rollouts
        family.reference = reference_step(family.student, family.teacher, family.rows, result.rollouts)
    assert result.rollouts == family.rollouts
    assert result.output.count("plain path") == (family.name not in FAMILIES)
    assert_step_matches(result, family.student, family.reference, frozen=() if trained_tower else family.tower)


@pytest.mark.parametrize(("ranks", "stage"), [(1, 0), (2, 2), (2, 3)])
@pytest.mark.parametrize(("ours", "theirs"), [("llama", "qwen3_moe"), ("qwen3_vl", "qwen3_vl_moe")])
def test_a_dense_student_with_a_mixture_of_experts_as_teacher(tmp_path, base, ours, theirs, ranks, stage):
    student = BUILDERS[ours][0](tmp_path / "student", stop_ids=MANY_STOP_IDS)
    teacher, rows = BUILDERS[theirs][0](tmp_path / "teacher", seed=1), write_rows_for(FAMILIES[ours].takes, tmp_path)
    settings = {"student.model": student, "teacher.model": teacher, "data.train": rows, "train.zero_stage": stage}
    settings |= {"train.max_tokens_per_micro_batch": 150, "train.activation_checkpointing": True}
    result = train(tmp_path, base | REVEALING_STEP | settings, ranks).succeeded()
    assert_step_matches(result, student, reference_step(student, teacher, rows, result.rollouts), BUILDERS[ours][1])


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [("qwen3_vl", "qwen3_5"), ("qwen3_5", "qwen2_5_vl"), ("qwen3_vl", "qwen3_moe"), ("gemma3", "llama")],
)
def test_a_teacher_of_another_family_or_without_a_tower(tmp_path, base, ours, theirs):
    student = BUILDERS[ours][0](tmp_path / "student", stop_ids=MANY_STOP_IDS)
    teacher, rows = BUILDERS[theirs][0](tmp_path / "teacher", seed=1), write_rows_for(("image",), tmp_path)
    settings = base | {"student.model": student, "teacher.model": teacher, "data.train": rows}
    if not FAMILIES[theirs].takes:
        train(tmp_path, settings).refused("rows.jsonl, line 1", "teacher's model", "takes no images", "teacher_images")
        write_rows(rows, [row | {"teacher_images": [], "teacher_prompt": "A red bar."} for row in read_rows(rows)])
    result = train(tmp_path, settings | REVEALING_STEP, 2).succeeded()
    assert_step_matches(result, student, reference_step(student, teacher, rows, result.rollouts), BUILDERS[ours][1])


@pytest.mark.parametrize(("build", "kind"), [(checkpoints.text_model, "image"), (checkpoints.internvl, "video")])
def test_media_that_a_family_does_not_take(tmp_path, rows, build, kind):
    row = {"prompt": "?", "images": [], f"{kind}s": [rows.replace("rows.jsonl", "0.png")]}
    settings = {"student.model": build(tmp_path / "model"), "data.train": write_rows(tmp_path / "rows.jsonl", [row])}
    train(tmp_path, settings).refused("rows.jsonl, line 1", f"takes no {kind}s")
