"""`eval/divergence` and `eval/drift` under each kind of loss, teacher, student and layout."""

import pytest
import torch

from tests.support import checkpoints
from tests.support.adapters import write_adapter, write_merged
from tests.support.checks.commands.eval_command import command
from tests.support.checks.training.without_answers import (
    assert_measured_naively,
    assert_run_is_measured_naively,
    measured_run,
    naive_metrics,
)
from tests.support.files import read_rows, write_rows
from tests.support.held_out_oracle import naive_divergence, token_divergences
from tests.support.ranks import train
from tests.support.runs import final_weights


@pytest.fixture
def settings(base, tmp_path):
    return measured_run(base, tmp_path)


@pytest.mark.parametrize(
    ("changes", "ranks", "loss"),
    [
        ({"loss.top_k": 5, "loss.beta": 1}, 1, {"top_k": 5, "beta": 1}),
        ({"loss.clip": 0.01, "loss.beta": 0, "loss.chunk_tokens": 3}, 1, {"clip": 0.01, "beta": 0}),
        ({"loss.sampled_token": True}, 1, {"beta": 1}),
        ({"loss.routing": "sft"}, 1, {}),
        ({"loss.routing": "examples.jsd:jsd", "eval.teachers": False}, 1, {}),
        ({"train.backbone": "plain", "teacher.offload": True}, 1, {}),
        ({"train.zero_stage": 2, "train.sequence_parallel_size": 2}, 2, {}),
        ({"train.zero_stage": 3, "eval.gather_weights": False, "teachers.reference.placement": "sharded"}, 2, {}),
        ({"train.zero_stage": 3, "train.backbone": "plain", "student.freeze": []}, 2, {}),
        ({"train.zero_stage": 0}, 4, {}),  # one rank has no retained prompt
    ],
    ids=str,
)
def test_each_loss_and_layout(tmp_path, settings, changes, ranks, loss):
    assert_run_is_measured_naively(train(tmp_path, settings | changes, ranks).succeeded(), settings, **loss)


def test_a_live_teacher_is_the_student_as_it_is_at_each_evaluation(tmp_path, settings):
    settings |= {"teacher.model": "live"}
    result = train(tmp_path, settings).succeeded()
    final = result.folder / "final"
    expected = naive_metrics(settings, final, teacher=final)
    assert_measured_naively(result.evaluations[-1], expected)
    output = command("eval", tmp_path, settings, "--checkpoint", result.folder, ranks=2).succeeded().output
    assert f"teacher: {expected['eval/divergence']:.4g}\n" in output and f": {expected['eval/drift']:.4g}\n" in output


def test_an_adapter_that_goes_on_training_drifts_from_its_own_start(tmp_path, settings, student):
    adapter = write_adapter(student, tmp_path / "adapter")
    result = train(tmp_path, settings | {"student.model": str(adapter)}).succeeded()
    initial = write_merged(student, adapter, tmp_path / "initial")
    final = write_merged(student, result.folder / "final", tmp_path / "merged")
    assert result.evaluations[0]["eval/drift"] == 0
    assert_measured_naively(result.evaluations[-1], naive_metrics(settings, final, initial))


def test_each_row_has_its_own_teacher_and_only_rows_with_answers_count_in_the_accuracy(tmp_path, settings, student):
    def write(name, teacher, **columns):
        rows = [{"prompt": f"{name} {n}?", "teacher_prompt": f"Hint {n}", "by": teacher, **columns} for n in range(3)]
        return write_rows(tmp_path / f"{name}.jsonl", rows)

    graded = write("graded", "teacher", answer="a")
    ungraded = write("open", "twin")
    changes = {"data.train": [graded, ungraded], "data.eval": [graded, ungraded], "data.teacher_column": "by"}
    changes |= {"teachers.twin": {}, "eval.samples": 2}
    first = train(tmp_path, settings | changes, ranks=2).succeeded().evaluations[0]
    by_source = {
        "graded": token_divergences(student, settings["teacher.model"], graded, 4),
        "open": token_divergences(student, student, ungraded, 4),
    }
    for name, divergences in by_source.items():
        assert first[f"source/{name}/eval/divergence"] == pytest.approx(torch.cat(divergences).mean().item(), rel=2e-4)
    all_tokens = torch.cat([*by_source["graded"], *by_source["open"]])
    assert first["eval/divergence"] == pytest.approx(all_tokens.mean().item(), rel=2e-4)
    assert {name for name in first if name.startswith("source/open/")} == {"source/open/eval/divergence"}
    assert {"eval/accuracy", "eval/teacher_accuracy", "eval/mean@2", "source/graded/eval/pass@2"} <= first.keys()


def test_a_share_of_prompts_is_held_out_and_patience_follows_its_divergence(tmp_path, settings):
    rows = [{"id": n, "prompt": f"Tell me of {n}."} for n in range(10)]
    changes = {"data.train": write_rows(tmp_path / "all.jsonl", rows), "data.eval": None, "data.eval_fraction": 0.3}
    changes |= {"train.learning_rate": 0, "train.steps": 5, "train.eval_every": 1, "train.patience": 2}
    result = train(tmp_path, settings | changes).succeeded()
    assert len(result.steps) == 2
    ids = [verdict["id"] for verdict in read_rows(result.folder / "verdicts/step-000000.jsonl")]
    held_out = write_rows(tmp_path / "held.jsonl", [rows[number] for number in ids])
    expected = naive_divergence(settings["student.model"], settings["teacher.model"], held_out, 4)
    assert len(ids) == 3 and result.evaluations[0]["eval/divergence"] == pytest.approx(expected, rel=2e-4)


def test_a_teacher_that_is_loaded_for_evaluation_alone_changes_no_sample_and_no_weight(tmp_path):
    """It has a narrower head than the student, and ends replies at other ids."""
    rows = write_rows(tmp_path / "rows.jsonl", [{"prompt": f"Tell me of {n}."} for n in range(3)])
    teacher = checkpoints.text_model(tmp_path / "teacher", seed=1, stop_ids=checkpoints.MANY_STOP_IDS, vocab_size=264)
    settings = {"student.model": checkpoints.text_model(tmp_path / "student"), "teacher.model": teacher}
    settings |= {"data.train": rows, "loss.routing": "grpo", "reward.functions": "tests.support.rewards:lucky"}
    settings |= {"rollout.samples_per_prompt": 4, "rollout.max_new_tokens": 8, "train.steps": 2}
    alone = train(tmp_path / "alone", settings).succeeded()
    measured = train(tmp_path / "measured", settings | {"data.eval": rows}).succeeded()
    assert measured.evaluations[0]["eval/divergence"] > 0 and measured.steps[0]["grad_norm"] > 0
    assert measured.rollouts == alone.rollouts and final_weights(measured.folder) == final_weights(alone.folder)


def test_a_fork_that_gains_retained_prompts_drifts_from_the_initial_student_and_not_from_its_parent(tmp_path, settings):
    parent = train(tmp_path / "parent", settings | {"eval.retain": None, "train.steps": 1}).succeeded()
    changes = {"train.fork_from": str(parent.folder), "train.learning_rate": 0.01, "train.zero_stage": 3}
    fork = train(tmp_path / "fork", settings | changes, ranks=2).succeeded()
    assert_measured_naively(fork.evaluations[-1], naive_metrics(settings, fork.folder / "final"))
