"""A teacher that can see lifts a fresh student, and the probe tells where such a teacher's lead comes from."""

import json

import pytest
from PIL import Image

from tests.support.checks.training.colour_task import CHANCE, distil, make_colour_task, settings_for
from tests.support.ranks import run_ranks, train, write_config


@pytest.fixture(scope="module")
def task(tmp_path_factory):
    return make_colour_task(tmp_path_factory.mktemp("colours"))


def test_the_student_comes_close_to_its_teacher(tmp_path, task):
    result = distil(tmp_path, task, task.training_rows)
    before, after = result.evaluations
    teacher_accuracy = before["eval/teacher_accuracy"]
    accuracy = after["eval/accuracy"]
    assert accuracy >= teacher_accuracy - 0.05
    assert result.output.splitlines()[-1].endswith(f"teacher {teacher_accuracy:.1%}, after {accuracy:.1%}")


def test_the_probe_and_the_control_tell_that_a_teachers_lead_is_its_picture(tmp_path, task):
    """The student is the same model, shown a grey picture."""
    Image.new("RGB", (28, 28), "grey").save(task.folder / "grey.png")
    rows = [row | {"images": ["grey.png"], "teacher_images": row["images"]} for row in task.held_out_rows]
    settings = settings_for(tmp_path, task, rows)
    settings |= {"student.model": task.teacher, "teacher.model": "self", "data.eval": None}
    probed = run_ranks(tmp_path, ["probe", "--config", write_config(tmp_path, settings)]).succeeded()
    found = json.loads((probed.folder / "probe.json").read_text())
    assert found["teacher"] >= 0.95 and found["teacher_with_shuffled_privilege"] <= CHANCE + 0.1
    assert found["student"] == found["teacher_without_privilege"] == found["student_on_blank_image"] == CHANCE
    assert "should help" in probed.output and "hardly using the picture" in probed.output

    settings |= {"data.eval": settings["data.train"], "teacher.shuffle_privilege": True, "train.steps": 1}
    before, _ = train(tmp_path, settings).succeeded().evaluations
    assert before["eval/teacher_accuracy"] == found["teacher_with_shuffled_privilege"]
