"""A fork keeps its parent's divergence and drift only where it measures them in the same way."""

import pytest

from tests.support.checks.checkpoints.forks import (
    assert_an_unchanged_fork_is_the_unbroken_run,
    from_step,
    write_forkable_task,
)
from tests.support.files import read_rows, write_rows
from tests.support.ranks import train


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    return write_forkable_task(tmp_path_factory.mktemp("task"))


def steps_with(metric, result):
    return [line["step"] for line in result.evaluations if metric in line]


def test_without_answers(tmp_path, settings):
    rows = read_rows(settings["data.train"])
    prompts = [{"prompt": row["prompt"], "teacher_prompt": row["teacher_prompt"]} for row in rows]
    unanswered = settings | {
        "data.eval": write_rows(tmp_path / "prompts.jsonl", prompts),
        "eval.retain": write_rows(tmp_path / "retain.jsonl", [{"prompt": "Hello?"}]),
    }
    parent, same = assert_an_unchanged_fork_is_the_unbroken_run(tmp_path, unanswered, ranks=1)
    assert steps_with("eval/divergence", same) == steps_with("eval/drift", same) == [0, 2, 4]

    for name, change in {"beta": {"loss.beta": 1}, "teacher": {"teacher.model": "ema"}}.items():
        fork = train(tmp_path / name, unanswered | change | from_step(2, parent)).succeeded()
        assert steps_with("eval/divergence", fork) == [2, 4]
        assert fork.evaluations[0]["eval/divergence"] != parent.evaluations[1]["eval/divergence"]
        assert fork.evaluations[0]["eval/drift"] == parent.evaluations[1]["eval/drift"] > 0


def test_with_answers_the_accuracy_stays(tmp_path, settings):
    parent = train(tmp_path / "parent", settings).succeeded()
    fork = train(tmp_path, settings | {"loss.beta": 1} | from_step(2, parent)).succeeded()
    assert steps_with("eval/divergence", parent) == [0, 2, 4]
    assert steps_with("eval/divergence", fork) == [4]
    assert steps_with("eval/accuracy", fork) == [0, 2, 4]
