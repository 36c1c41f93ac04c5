"""The first recipe for images, and its stop for a teacher that does not lead."""

import json
import re

import pytest

from tests.support import checkpoints
from tests.support.files import REPOSITORY, read_rows, write_picture, write_rows
from tests.support.ranks import run_ranks, train


@pytest.fixture(scope="module")
def smolvlm(tmp_path_factory):
    return checkpoints.smolvlm(tmp_path_factory.mktemp("smolvlm"), stop_ids=checkpoints.MANY_STOP_IDS)


def test_the_starters_teacher_gets_rules_and_a_hint_but_never_the_answer(tmp_path, smolvlm):
    rows = [{"question": f"Code {n}?", "answer": f"secret{n}"} for n in range(5)]
    rows[0]["image"] = write_picture(tmp_path / "a.png", 60, 40)
    for row in rows[1::2]:
        row["hint"] = "Count on."
    settings = {
        "student.model": smolvlm,
        "data.train": write_rows(tmp_path / "rows.jsonl", rows),
        "output_dir": tmp_path / "run",
        "logging.wandb": "disabled",
        "train.steps": 1,
        "train.prompts_per_step": 4,
        "train.min_teacher_lead": "null",  # random weights cannot lead
    }
    flags = [f"--{key}={value}" for key, value in settings.items()]
    result = run_ranks(tmp_path, ["train", "--config", "starter.yaml", *flags]).succeeded()
    assert "Holding out 1 of 5" in result.output and result.steps[0]["loss"] > 0
    assert "\nThe teacher's template reads `hint`" in result.output  # as a fact, and no warning
    assert (result.folder / "report.html").exists()
    shown = json.loads((result.folder / "samples/step-000001.json").read_text())
    student_prompts = [example["student"]["prompt"] for example in shown["examples"]]
    teacher_prompts = [example["teacher"]["prompt"] for example in shown["examples"]]
    assert len(teacher_prompts) == 4 and all("Use as few words" in prompt for prompt in teacher_prompts)
    assert {"Count on.\nKeep to" in prompt for prompt in teacher_prompts} == {True, False}
    assert not any("secret" in prompt for prompt in teacher_prompts)
    assert not any("Use as few words" in prompt or "Count on." in prompt for prompt in student_prompts)


def test_the_starter_takes_the_manuals_loss_and_a_held_out_file(tmp_path, monkeypatch, smolvlm):
    monkeypatch.chdir(tmp_path)
    page = (REPOSITORY / "docs/first_run.md").read_text()
    (tmp_path / "my_loss.py").write_text(re.search("```python\n(.*?)```", page, re.DOTALL)[1])
    write_rows(tmp_path / "rows.jsonl", [{"question": "1 + 1?", "answer": "2"}])
    write_rows(tmp_path / "held.jsonl", [{"question": "1 + 2?", "answer": "3"}])
    command = ["train", "--config=starter.yaml", "--data.eval=held.jsonl", "--loss.routing=my_loss:reverse_kl"]
    command += [f"--student.model={smolvlm}", "--output_dir=run", "--logging.wandb=disabled", "--train.steps=1"]
    run_ranks(tmp_path, command).refused("does not lead", "On 1 held-out")
    (step,) = run_ranks(tmp_path, [*command, "--train.min_teacher_lead=null"]).succeeded().steps
    assert step["loss"] == pytest.approx(step["kl/reverse"], rel=1e-2) and step["loss"] > 0


def test_a_run_stops_until_its_teacher_leads_and_then_trains_in_the_same_folder(tmp_path, base):
    """The held-out answers are the other model's own replies, so that model leads and the student itself does not."""
    questions = [{"prompt": f"What is {n} and {n}?", "answer": "unknown"} for n in range(4)]
    held_out = write_rows(tmp_path / "held.jsonl", questions)
    settings = base | {"data.eval": held_out, "train.min_teacher_lead": 0.05, "train.prompts_per_step": 2}
    as_student = settings | {"student.model": base["teacher.model"], "train.min_teacher_lead": None}
    verdicts = read_rows(train(tmp_path / "answers", as_student).succeeded().folder / "verdicts/step-000000.jsonl")
    write_rows(held_out, [row | {"answer": verdict["text"]} for row, verdict in zip(questions, verdicts, strict=True)])

    errors = []
    for ranks in (2, 1):
        stopped = train(tmp_path, settings | {"teacher.model": "self"}, ranks)
        stopped.refused("does not lead", "On 4 held-out", "teacher scores 0.0% and the student 0.0%")
        assert not stopped.steps and len(stopped.evaluations) == 1
        assert not (stopped.folder / "final").exists() and not list(stopped.folder.glob("checkpoints/*"))
        errors.append(stopped.output[stopped.output.index("error: ") :].splitlines()[:4])
    assert errors[0] == errors[1]

    mended = train(tmp_path, settings).succeeded()
    assert "The teacher leads by 100.0 points" in mended.output
    assert [line["step"] for line in mended.evaluations] == [0, 1] and len(mended.steps) == 1

    # The check belongs to the start of a run, so it never holds up one that is under way.
    longer = settings | {"train.steps": 2, "train.min_teacher_lead": 1}
    assert len(train(tmp_path, longer).succeeded().steps) == 2


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"data.eval": None}, "no rows are held out"),
        ({"eval.teachers": False}, "eval.teachers is false"),
        ({"loss.routing": "sft", "teacher.model": "self"}, "no objective in loss.routing"),
        ({"teacher.context": "sibling", "rollout.samples_per_prompt": 2}, "teacher.context reads"),
    ],
)
def test_a_lead_that_cannot_be_measured_is_refused_before_any_weights_load(tmp_path, base, changes, cause):
    rows = write_rows(tmp_path / "rows.jsonl", [{"prompt": "1 + 1?", "answer": "2"}])
    held_out = write_rows(tmp_path / "held.jsonl", [{"prompt": "1 + 2?", "answer": "3"}])
    settings = base | {"data.train": rows, "data.eval": held_out, "train.min_teacher_lead": 0.05}
    result = train(tmp_path, settings | changes).refused("train.min_teacher_lead", cause)
    assert "Training " not in result.output
