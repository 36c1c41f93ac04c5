"""The control for the proof that a student learns: a teacher that is shown other rows' pictures teaches nothing."""

import random

from tests.support.checks.training.colour_task import CHANCE, distil, make_colour_task


def test_shuffled_teacher_images_lower_the_loss_but_teach_nothing(tmp_path):
    task = make_colour_task(tmp_path)
    donors = random.Random(0).sample(task.training_rows, len(task.training_rows))
    rows = [row | {"teacher_images": donor["images"]} for row, donor in zip(task.training_rows, donors, strict=True)]
    result = distil(tmp_path, task, rows)
    assert result.steps[-1]["loss"] < result.steps[0]["loss"] / 2
    assert result.evaluations[-1]["eval/accuracy"] <= CHANCE + 0.15
