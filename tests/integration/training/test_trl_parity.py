import pytest

from tests.support import checkpoints
from tests.support.files import write_picture, write_rows
from tests.support.ranks import train
from tests.support.trl_baseline import train_with_trl


@pytest.mark.parametrize("beta", [0.0, 0.5, 1.0])
def test_the_loss_equals_that_of_trls_distillation_trainer(tmp_path, beta):
    student = checkpoints.llava_onevision(tmp_path / "student")
    teacher = checkpoints.llava_onevision(tmp_path / "teacher", seed=1, hidden=48)  # TRL needs heads of one width
    questions = {"Which is tallest?": (80, 56), "Why?": (31, 97), "Read the title aloud.": (60, 60)}
    rows = [
        {"prompt": question, "images": [write_picture(tmp_path / f"{size[0]}.png", *size)]}
        for question, size in questions.items()
    ]
    path = write_rows(tmp_path / "rows.jsonl", rows)

    (theirs,) = train_with_trl(
        tmp_path / "trl",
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
    (ours,) = train(tmp_path, settings).succeeded().steps

    assert ours["loss"] == pytest.approx(theirs["loss"], rel=1e-5)
    assert ours["grad_norm"] == pytest.approx(theirs["grad_norm"], rel=1e-4)
