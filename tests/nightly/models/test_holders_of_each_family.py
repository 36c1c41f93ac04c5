"""Each family's run as the student and the teacher of another, as an adapter, a checkpoint and whole weights."""

import pytest

from tests.support.ranks import run_ranks, train

LAYOUTS = {"one rank": (1, {}), "sharded": (2, {"train.zero_stage": 3, "teacher.placement": "sharded"})}


@pytest.mark.parametrize(("lora", "layout"), [({"r": 2}, "one rank"), ({"r": 2}, "sharded"), (None, "sharded")])
def test_every_form_of_a_trained_model_gives_one_loss(tmp_path, family, lora, layout):
    settings = {
        "student.model": family.student,
        "teacher.model": family.teacher,
        "data.train": family.rows,
        "rollout.max_new_tokens": 4,
        "train.prompts_per_step": 7,
        "train.steps": 1,
        "train.learning_rate": 1e-2,
    }
    run = train(tmp_path / "first", settings | {"student.lora": lora, "student.freeze": []}).succeeded().folder
    merged = tmp_path / "merged"
    run_ranks(tmp_path, ["export", str(run), str(merged), *(["--merge-lora"] if lora else [])]).succeeded()
    checkpoint = run / "checkpoints/step-000001"
    settings |= {"teacher.prompt_template": "Think. {{ prompt }}"}

    def first_loss(name, student, teacher, ranks=1, changes=None):
        models = {"student.model": str(student), "teacher.model": str(teacher)}
        return train(tmp_path / name, settings | models | (changes or {}), ranks).succeeded().steps[0]["loss"]

    expected = first_loss("whole", merged, merged)
    assert first_loss("final", run, checkpoint, *LAYOUTS[layout]) == pytest.approx(expected, rel=1e-3)
    assert first_loss("checkpoint", checkpoint, "self", *LAYOUTS[layout]) == pytest.approx(expected, rel=1e-3)
