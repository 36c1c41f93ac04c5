"""The plain path as a run's whole life meets it: beside the packed one, resumed, evaluated and exported."""

import os

import pytest
import torch
from safetensors.torch import load_file

from tests.support import architectures, checkpoints
from tests.support.checkpoints import MANY_STOP_IDS
from tests.support.files import read_rows, write_rows_for
from tests.support.gradients import REVEALING_STEP, assert_step_matches
from tests.support.interruptions import train_until
from tests.support.oracle import load_plain, reference_step
from tests.support.ranks import run_ranks, train, write_config
from tests.support.runs import assert_close, assert_identical, final_weights

PLAIN = {"train.backbone": "plain"}


@pytest.mark.parametrize(("first", "then"), [({}, PLAIN), (PLAIN, {})], ids=["to plain", "to packed"])
def test_a_run_resumes_on_the_other_path(tmp_path, resumable, unbroken, first, then):
    before = train_until(2, tmp_path, resumable | first)
    after = train(tmp_path, resumable | then | {"train.zero_stage": 3}, 2).succeeded()
    assert_close(after, unbroken)
    said = "the teacher take the plain path, which reads one sample at a time and is slower: train.backbone is plain"
    assert [run.output.count(said) for run in (before, after)] == [bool(first), bool(then)]


@pytest.mark.parametrize("lora", [None, {"r": 2}], ids=["full", "LoRA"])
def test_gemma_3_resumes_bit_for_bit_and_is_evaluated_and_exported(tmp_path, resumable, lora):
    student = checkpoints.gemma3(tmp_path / "student", stop_ids=MANY_STOP_IDS)
    settings = resumable | {"student.model": student, "teacher.model": "self", "student.lora": lora, "train.steps": 4}
    whole = train(tmp_path / "whole", settings, 2).succeeded()
    train_until(2, tmp_path, settings, 2)
    assert_identical(train(tmp_path, settings, 2).succeeded(), whole)

    run_ranks(tmp_path, ["export", str(whole.folder), str(tmp_path / "out/final")]).succeeded()
    assert final_weights(tmp_path / "out") == final_weights(whole.folder)
    ids = torch.tensor([[5, 6, 7]])
    assert not torch.allclose(
        load_plain(tmp_path / "out/final")(ids).logits, load_plain(student)(ids).logits, atol=1e-4
    )
    replies = []
    for model in ("final", "checkpoints/step-000004"):
        arguments = ["eval", "--config", write_config(tmp_path, settings), "--checkpoint", str(whole.folder / model)]
        assert run_ranks(tmp_path, arguments).succeeded().output.count("plain path") == 1
        replies.append([each["text"] for each in read_rows(tmp_path / "run/predictions.jsonl")])
    assert replies[0] == replies[1] and len(replies[0]) == 7


@pytest.mark.parametrize("command", ["check", "probe"])
def test_the_other_commands_say_so_once(tmp_path, base, rows, command):
    settings = base | {
        "student.model": checkpoints.gemma3(tmp_path / "model"),
        "teacher.model": "self",
        "data.eval": rows,
    }
    result = run_ranks(tmp_path, [command, "--config", write_config(tmp_path, settings)]).succeeded()
    assert result.output.count("plain path") == 1 and "no packed path for this gemma3 model" in result.output


@pytest.mark.parametrize(("ours", "theirs"), [("gemma2", "llama"), ("llama", "phi"), ("phi", "granite")])
def test_either_model_on_either_path_with_heads_of_any_kind(tmp_path, base, ours, theirs):
    student = architectures.text(tmp_path / "student", ours, stop_ids=MANY_STOP_IDS)
    teacher, rows = architectures.text(tmp_path / "teacher", theirs, seed=1), write_rows_for((), tmp_path)
    settings = {"student.model": student, "teacher.model": teacher, "data.train": rows, "train.zero_stage": 3}
    result = train(tmp_path, base | REVEALING_STEP | settings, 2).succeeded()
    assert result.output.count("plain path") == 2 - ("llama" in (ours, theirs))
    assert_step_matches(result, student, reference_step(student, teacher, rows, result.rollouts))


def test_rewards_and_references_train_as_on_the_packed_path(tmp_path, base):
    settings = base | {"loss.routing": {"all_wrong": "sft", "wrong": "distil", "right": "grpo"}, "train.steps": 2}
    settings |= {"data.answer_match": "tests.support.rewards:lucky", "train.adam_epsilon": 1e-3}
    packed, plain = (train(tmp_path / str(n), settings | each, 2).succeeded() for n, each in enumerate(({}, PLAIN)))
    assert_close(plain, packed)
    torch.testing.assert_close(*(load_file(run.folder / "final/model.safetensors") for run in (plain, packed)))


def spoil_one_ranks_packed_path():
    from opsd.models.layers.prefix_attention import PrefixAttention

    if os.environ["RANK"] == "1":
        PrefixAttention.__call__ = lambda _, query, *__: query


def test_ranks_that_disagree_about_the_path_stop_together(tmp_path, base):
    train(tmp_path, base, 2, prepare=spoil_one_ranks_packed_path).refused("on some ranks only", "train.backbone")
