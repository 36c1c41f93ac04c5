"""A run never passes off an earlier result as that of today's rows, media, models, code or settings of evaluation."""

import os
import shutil
from functools import partial

import datasets
import pytest

import opsd
from tests.support import checkpoints
from tests.support.files import copy_checkpoint, edited_weights, key_ending, read_rows, write_picture, write_rows
from tests.support.interruptions import script_accuracies
from tests.support.ranks import run_function, run_ranks, train, write_config
from tests.support.runs import checkpoint_names, snapshot

SUMS = [{"prompt": f"What is {n}+{n}?", "answer": str(2 * n)} for n in range(6)]
LOSS = """
from scales import SCALE

def loss(batch):
    student = batch.student_logits.log_softmax(-1)
    return SCALE * (student.exp() * (student - batch.teacher_logits.log_softmax(-1))).sum(-1)
"""


@pytest.fixture
def settings(tmp_path, student):
    rows = [{**row, "image": write_picture(tmp_path / f"{n}.png", 28, 28, n)} for n, row in enumerate(SUMS)]
    return {
        "student.model": copy_checkpoint(student, tmp_path / "model"),
        "student.lora": {"r": 2},
        "teacher.prompt_template": "{{ answer }} {{ prompt }}",
        "data.train": write_rows(tmp_path / "train.jsonl", rows[:4]),
        "data.eval": write_rows(tmp_path / "eval.jsonl", rows[4:]),
        "rollout.max_new_tokens": 4,
        "train.steps": 1,
        "train.prompts_per_step": 2,
    }


def nudge_one_weight(folder):
    """By so little that a sample of the weights, in bfloat16, stays the same."""
    with edited_weights(folder) as weights:
        weights[key_ending(weights, "embed_tokens.weight")][0, 1] += 1e-6


def test_a_finished_run_without_checkpoints_names_all_that_has_changed(tmp_path, settings):
    settings |= {"train.save_every": 0}
    run = train(tmp_path, settings).succeeded().folder
    before = snapshot(run)
    write_picture(tmp_path / "4.png", 28, 28, 99)
    write_rows(tmp_path / "train.jsonl", read_rows(tmp_path / "train.jsonl")[:3])
    nudge_one_weight(tmp_path / "model")
    train(tmp_path, settings | {"eval.max_new_tokens": 2}, 2).refused(
        "data.train has other rows",
        "data.eval has other images",
        "student.model has other weights",
        "eval.max_new_tokens was 4 and is now 2",
    )
    assert snapshot(run) == before


def test_a_replaced_image_stops_a_resume_also_behind_a_row_that_has_gone_bad(tmp_path, settings):
    train(tmp_path, settings).succeeded()
    longer = settings | {"train.steps": 2}
    write_picture(tmp_path / "2.png", 28, 28, 99)
    phrases = "data.train has other images", "train.jsonl, line 3", "train.allow_changed_inputs"
    train(tmp_path, longer, 2).refused(*phrases)
    (tmp_path / "0.png").unlink()
    longer |= {"data.skip_bad_rows": True}
    train(tmp_path, longer).refused(*phrases)

    longer |= {"train.allow_changed_inputs": True}
    result = train(tmp_path, longer).succeeded()
    assert "warning: data.train has other images" in result.output
    assert [line["step"] for line in result.evaluations] == [0, 1, 2]
    nudge_one_weight(tmp_path / "model")
    train(tmp_path, longer | {"train.steps": 3}).refused("student.model has other weights")


def test_scores_under_other_settings_are_never_compared(tmp_path, settings):
    settings |= {"train.steps": 2, "train.eval_every": 1, "train.keep_checkpoints": 1}
    train(tmp_path, settings, prepare=partial(script_accuracies, [0.1, 0.3, 0.2])).succeeded()
    longer = settings | {"train.steps": 3, "eval.max_new_tokens": 2}
    train(tmp_path, longer).refused("eval.max_new_tokens was 4 and is now 2", "train.allow_changed_inputs")

    longer |= {"train.allow_changed_inputs": True}
    result = train(tmp_path, longer, prepare=partial(script_accuracies, [0.8, 0.9])).succeeded()
    assert [(line["step"], line["eval/accuracy"]) for line in result.evaluations] == [(2, 0.8), (3, 0.9)]
    assert len(result.steps) == 3 and checkpoint_names(result) == ["step-000003"]
    assert "before 10.0%" not in result.output
    earlier = result.folder / "scores.step-2"
    assert [line["eval/accuracy"] for line in read_rows(earlier / "metrics.jsonl")] == [0.1, 0.3, 0.2]
    exported = run_ranks(tmp_path, ["export", str(earlier), str(tmp_path / "best"), "--best"]).succeeded()
    assert "Step 1 is in" in exported.output


def test_a_mended_answer_check_starts_the_scores_anew(tmp_path, settings):
    source = "def check(completions):\n    return [{}] * len(completions)\n"
    (tmp_path / "checks.py").write_text(source.format(0))
    settings |= {"data.answer_match": "checks:check"}
    inside = partial(os.chdir, tmp_path)
    first = train(tmp_path, settings, prepare=inside).succeeded()
    assert "No step beat the start" in first.output and "best checkpoint" not in first.output
    export = ["export", str(first.folder), str(tmp_path / "best"), "--best"]
    assert "warning: No checkpoint beat the start" in run_ranks(tmp_path, export).succeeded().output
    (tmp_path / "checks.py").write_text(source.format(1.0))
    result = train(tmp_path, settings | {"train.steps": 2}, prepare=inside).succeeded()
    assert "cannot be compared" in result.output
    assert [line["eval/accuracy"] for line in result.evaluations] == [1.0]


def test_an_adapter_is_scored_on_its_own_base_and_on_unseen_rows_only(tmp_path, settings):
    settings |= {"data.eval": None, "data.eval_fraction": 0.25}
    run = train(tmp_path, settings).succeeded().folder
    shutil.copytree(run / "final", tmp_path / "copied")
    run_ranks(tmp_path, ["export", str(run), str(tmp_path / "exported")]).succeeded()

    def score(model, more=()):
        config = write_config(tmp_path, settings | dict(more))
        return run_ranks(tmp_path, ["eval", "--config", config, "--checkpoint", str(model)])

    score(run).succeeded()
    score(run, {"data.eval_fraction": 0.5}).refused("are training rows of", "data.eval_fraction")
    nudge_one_weight(tmp_path / "model")
    for model in (tmp_path / "copied", tmp_path / "exported", run / "checkpoints/step-000001"):
        score(model).refused("has other weights than the run of")
    run_ranks(tmp_path, ["export", str(run), str(tmp_path / "again")]).refused("has other weights")


def work_in_a_notebook(folder):
    os.chdir(folder)
    config = {
        "student": {"model": checkpoints.text_model(folder / "model")},
        "teacher": {"prompt_template": "{{ answer }} {{ prompt }}"},
        "data": {"train": datasets.Dataset.from_list(SUMS)},
        "rollout": {"max_new_tokens": 4},
        "train": {"steps": 1, "prompts_per_step": 2},
        "logging": {"wandb": "disabled"},
    }

    def loss_of(name, objective, **more):
        return opsd.train(config, output_dir=name, loss={"routing": objective}, **more).metrics[0]["loss"]

    (folder / "mine.py").write_text(LOSS)
    (folder / "scales.py").write_text("SCALE = 1")
    plain = loss_of("first", "mine:loss")
    (folder / "scales.py").write_text("SCALE = 9")
    assert loss_of("second", "mine:loss") == pytest.approx(9 * plain)
    with pytest.raises(opsd.UserError, match="the objective mine:loss imports scales, which has changed"):
        loss_of("first", "mine:loss")
    with pytest.raises(opsd.UserError, match=r"data\.train has other rows"):
        loss_of("second", "mine:loss", data={"train": datasets.Dataset.from_list(SUMS[:3])})

    from mine import loss

    class Scaled:
        def __init__(self, scale):
            self.scale = scale
            self.calls = 0

        def __call__(self, batch):
            self.calls += 1
            return self.scale * loss(batch)

    objective = Scaled(2)
    for same in (objective, objective, Scaled(2)):  # its count of calls is no input
        assert loss_of("third", same) == pytest.approx(18 * plain)
    with pytest.raises(opsd.UserError, match=r"reads self\.scale, which has changed"):
        loss_of("third", Scaled(3))
    loss_of("fourth", lambda batch: loss(batch))
    with pytest.raises(opsd.UserError, match="lambda has changed"):
        loss_of("fourth", lambda batch: 2 * loss(batch))


def test_edited_files_and_redefined_objects_in_one_process(tmp_path):
    run_function(tmp_path, partial(work_in_a_notebook, tmp_path)).succeeded()
