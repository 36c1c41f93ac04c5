"""The plain path as a run's whole life meets it: beside the packed one, resumed, evaluated and exported."""

import os

import pytest

from tests.support import checkpoints
from tests.support.checks.checkpoints.resumes import assert_ends_close, copy_up_to_checkpoint
from tests.support.checks.models.plain_runs import (
    PLAIN,
    assert_text_models_match,
)
from tests.support.ranks import run_ranks, train, write_config


def test_a_packed_run_with_rewards_and_demonstrations_goes_on_alike_on_the_plain_path(tmp_path, base):
    settings = base | {
        "loss.routing": {"all_wrong": "sft", "wrong": "distil", "right": "grpo"},
        "data.answer_match": "tests.support.rewards:lucky",
        "train.steps": 2,
        "train.save_every": 1,
        "train.learning_rate": 1e-2,
        "train.adam_epsilon": 1e-3,
    }
    packed = train(tmp_path / "packed", settings).succeeded()
    copy_up_to_checkpoint(1, packed, tmp_path)
    plain = train(tmp_path, settings | PLAIN).succeeded()
    assert "Resuming after step 1" in plain.output
    assert_ends_close(plain, packed)
    assert "plain path" not in packed.output
    assert plain.output.count("the teacher take the plain path") == 1
    assert "train.backbone is plain" in plain.output


@pytest.mark.parametrize("command", ["check", "probe"])
def test_the_other_commands_say_so_once(tmp_path, base, rows, command):
    settings = base | {
        "student.model": checkpoints.gemma3(tmp_path / "model"),
        "teacher.model": "self",
        "data.eval": rows,
    }
    result = run_ranks(tmp_path, [command, "--config", write_config(tmp_path, settings)]).succeeded()
    assert result.output.count("plain path") == 1 and "no packed path for this gemma3 model" in result.output


@pytest.mark.parametrize(
    ("student_type", "teacher_type", "ranks", "stage"), [("gemma2", "llama", 1, 0), ("phi", "granite", 2, 3)]
)
def test_either_model_on_either_path_with_heads_of_any_kind(tmp_path, base, student_type, teacher_type, ranks, stage):
    assert_text_models_match(tmp_path, base | {"train.zero_stage": stage}, student_type, teacher_type, ranks)


def spoil_one_ranks_packed_path():
    from opsd.models.layers.gathered_attention import GatheredAttention

    if os.environ["RANK"] == "1":
        GatheredAttention.__call__ = lambda _, query, *__: query


def test_ranks_that_disagree_about_the_path_stop_together(tmp_path, base):
    train(tmp_path, base, 2, prepare=spoil_one_ranks_packed_path).refused("on some ranks only", "train.backbone")
