"""Compares a step with one of TRL's DistillationTrainer."""

import pytest

from tests.support import checkpoints
from tests.support.files import write_picture, write_rows
from tests.support.ranks import train
from tests.support.trl_baseline import train_with_trl


def check_the_loss_equals_trls(folder, beta):
    student = checkpoints.llava_onevision(folder / "student")
    teacher = checkpoints.llava_onevision(folder / "teacher", seed=1, hidden=48)  # TRL needs heads of one width
    questions = {"Which is tallest?": (80, 56), "Why?": (31, 97), "Read the title aloud.": (60, 60)}
    rows = [
        {"prompt": question, "images": [write_picture(folder / f"{size[0]}.png", *size)]}
        for question, size in questions.items()
    ]
    path = write_rows(folder / "rows.jsonl", rows)

    (expected,) = train_with_trl(
        folder / "trl",
        student,
        teacher,
        path,
        prompts_per_step=3,
        generation={"do_sample": False},
        max_completion_length=6,
        beta=beta,
        use_cpu=True,
    )
    settings = {"student.model": student, "teacher.model": teacher, "data.train": path, "loss.beta": beta}
    settings |= {"rollout.temperature": 0, "rollout.max_new_tokens": 6, "train.steps": 1, "train.prompts_per_step": 3}
    (step,) = train(folder, settings).succeeded().steps

    assert step["loss"] == pytest.approx(expected["loss"], rel=1e-5)
    assert step["grad_norm"] == pytest.approx(expected["grad_norm"], rel=1e-4)
